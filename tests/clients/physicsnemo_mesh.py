"""physicsnemo's mesh package, unmodified: tensorclasses without batch dimensions, with caches."""

import copy
import io
import pickle
import sys
import tempfile
from unittest.mock import MagicMock

import torch
from _parts import main, part, show

# physicsnemo imports these for its vision models and for S3. The mesh package uses neither, and
# timm needs a torchvision that is built for the torch in use.
for unused in ("s3fs", "timm.layers", "timm.layers.attention", "timm.models.swin_transformer"):
    sys.modules[unused] = MagicMock()

from physicsnemo.mesh import DomainMesh, Mesh, projections, repair, smoothing, spatial  # noqa: E402
from physicsnemo.mesh.primitives.surfaces import plane, sphere_icosahedral  # noqa: E402


def with_fields(mesh):
    mesh.point_data["heat"] = mesh.points.square().sum(-1) + mesh.points[:, 0]
    mesh.point_data["flow", "velocity"] = mesh.points.roll(1, -1)
    mesh.cell_data["pressure"] = torch.rand(mesh.n_cells)
    mesh.global_data["time"] = torch.tensor(0.5)
    return mesh


def sphere():
    return with_fields(sphere_icosahedral.load(subdivisions=1))


def sheet():
    return with_fields(plane.load(subdivisions=3))


def domain():
    return DomainMesh(sphere(), {"floor": sheet(), "roof": sheet()}, {"speed": torch.tensor(2.0)})


@part
def geometry():
    mesh = sphere()
    print(mesh)
    for name in ("cell_areas", "cell_normals", "point_normals", "gaussian_curvature_vertices"):
        show(name, getattr(mesh, name))
    show("cached", mesh)
    show("stripped", mesh.strip_caches())
    show("quality", mesh.quality_metrics)
    show("valid", mesh.validate())


@part
def transformations():
    mesh = sphere()
    show("normals", mesh.cell_normals)
    show("translated", mesh.translate([1.0, 0.0, 0.0]))
    show("scaled", mesh.scale(2.0))
    show("rotated", mesh.rotate(0.3, [0.0, 0.0, 1.0], transform_point_data=True))
    show("extruded", projections.extrude(sheet()))
    show("smoothed", smoothing.smooth_laplacian(mesh, n_iter=2))
    show("source", mesh)


@part
def selections():
    mesh = sphere()
    show("cells", mesh.slice_cells(torch.tensor([3, 1, 7])))
    show("points", mesh.slice_points(mesh.points[:, 2] > 0))
    show("merged", Mesh.merge([mesh, sheet()]))
    show("padded", mesh.pad(50, 90, data_padding_value=0.0))
    show("replaced", mesh.with_data(cell_data={"other": torch.ones(mesh.n_cells)}))


@part
def topology():
    mesh = sheet()
    for kind in ("linear", "loop"):
        show(kind, mesh.subdivide(filter=kind))
    show("facets", mesh.get_facet_mesh())
    show("boundary", mesh.get_boundary_mesh(data_source="points"))
    show("neighbours", mesh.get_point_to_points_adjacency())
    show("again", mesh.get_point_to_points_adjacency().to_list())
    show("dual", mesh.to_dual_graph())
    show("cleaned", Mesh.merge([mesh, mesh]).clean())
    show("repaired", repair.repair_mesh(mesh)[0])


@part
def fields():
    mesh = sphere()
    show("to points", mesh.cell_data_to_point_data())
    show("to cells", mesh.point_data_to_cell_data())
    show("derivatives", mesh.compute_point_derivatives(["heat"]))
    show("integral", mesh.integrate("pressure"))
    show("sampled", mesh.sample_data_at_points(mesh.cell_centroids[:4], data_source="points"))
    show("hierarchy", spatial.BVH.from_mesh(mesh))


@part
def gradients():
    mesh = sphere()
    points = mesh.points.clone().requires_grad_()
    Mesh(points, mesh.cells).scale(2.0).subdivide().cell_areas.sum().backward()
    show("gradient", points.grad)


@part
def domains():
    whole = domain()
    print(whole, whole.boundary_names)
    show("moved", whole.translate([0.0, 1.0, 0.0]))
    show("boundaries", whole.merge_boundaries())
    show("double", whole.to(torch.float64))


@part
def copies():
    for original in (sphere(), domain()):
        show("double", original.to(torch.float64))
        show("cpu", original.to("cpu"))
        show("clone", original.clone())
        show("deepcopy", copy.deepcopy(original))
        show("pickle", pickle.loads(pickle.dumps(original)))
        file = io.BytesIO()
        torch.save(original, file)
        show("torch.save", torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        with tempfile.TemporaryDirectory() as folder:
            original.save(f"{folder}/mesh")
            show("saved", type(original).load(f"{folder}/mesh"))


if __name__ == "__main__":
    main()
