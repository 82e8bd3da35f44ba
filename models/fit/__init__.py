"""The fast recipe, which is ours and not the paper's: each target is fitted directly, under a latent of its own."""
