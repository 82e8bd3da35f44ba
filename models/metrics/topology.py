"""What is wrong with a closed mesh as an object: holes through it, and pieces that float beside it."""

from typing import NamedTuple

import torch
from trimesh import Trimesh

from podia.models.mesh import piece_labels


class Defects(NamedTuple):
    holes: int  # tunnels and handles of the largest piece: its genus
    floaters: int  # other solid pieces. A cavity cannot be seen, and does not count.


def defects(mesh: Trimesh) -> Defects:
    vertices, faces = torch.tensor(mesh.vertices), torch.tensor(mesh.faces)
    pieces = piece_labels(faces, len(vertices))
    of_face, largest = pieces[faces[:, 0]], pieces.bincount().argmax()
    euler = (pieces == largest).sum() - (of_face == largest).sum() / 2  # each edge has two faces
    volumes = of_face.bincount(torch.linalg.det(vertices[faces]))
    return Defects(holes=round(float(2 - euler) / 2), floaters=max(0, int((volumes > 0).sum()) - 1))
