# `prefect deploy --all` deploys these to a process work pool named podia, on workers where podia is installed.
name: podia
pull: []

deployments:
  - name: full
    description: Adapt the published EG3D to a prompt. Needs a GPU.
    entrypoint: podia.flows.adapt.adapt
    parameters: { prompt: a horse, preset: full }
    work_pool: { name: podia }

  - name: mini
    description: Adapt the mini generator to a prompt, on any machine.
    entrypoint: podia.flows.adapt.adapt
    parameters: { prompt: a horse, preset: mini }
    work_pool: { name: podia }
