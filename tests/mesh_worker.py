"""One process of a job for test_meshes.py: `mesh_worker.py JOB PORT COUNT INDEX`. It prints JSON pairs."""

import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd
from jaxgd._core import parallel
from jaxgd._design import numpy_rows, xla_rows

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((10_001, 4)) * [1, 10, 0.1, 1]
Y = 1.0 * (RANDOM.logistic(size=len(X)) < X @ [0.8, -0.06, 3, 0])
CASES = {
    "smooth": {"loss": "logistic"},
    "l1": {"loss": "logistic", "l1": 0.01},
    "own": {"loss": lambda eta, y: jnp.where(y > eta, 0.8, 0.2) * (y - eta) ** 2},
}


def tall_problem():
    random = np.random.default_rng(1)
    tall = random.standard_normal((200_000, 30))
    return tall, 1.0 * (random.logistic(size=len(tall)) < tall[:, 0])


def report(name, value):
    print(json.dumps([name, np.asarray(value).tolist()]), flush=True)


def fits(mesh, mine, index):
    for name, options in CASES.items():
        report(name, jaxgd.fit(X[mine], Y[mine], mesh=mesh, **options).params)
    report("stderr", jaxgd.fit(X[mine], Y[mine], "logistic", mesh=mesh).summary().stderr)
    if jax.process_count() == 1:
        with jax.enable_x64(True):
            sharded = jax.device_put(X[:-1], jax.NamedSharding(mesh, jax.P("rows")))
        report("sharded array", jaxgd.fit(sharded, Y[:-1], "logistic").params)
        return
    bad = X[mine].copy()
    bad[5, 2] = np.nan if index else 0
    for name, cells, l2 in (("bad cell", bad, 0), ("other options", X[mine], 1 + index)):
        try:
            jaxgd.fit(cells, Y[mine], "logistic", l2=l2, mesh=mesh)
        except jaxgd.InputError as error:
            report(name, str(error))
    table = {"x": X[mine, 0], "part": ["a" if i < 3000 else "bc"[i % 2] for i in range(len(Y))][mine]}
    report("table", jaxgd.fit(table, Y[mine], "logistic", mesh=mesh).params)


def on_other_cores(mesh, index):
    """The sample is large enough to be shared among threads, whose number changes the last bits of its sums."""
    parallel.cores = numpy_rows.cores = xla_rows.cores = lambda: 1 + 2 * index
    tall, y = tall_problem()
    report("params", jaxgd.fit(tall[index::2], y[index::2], "logistic", mesh=mesh).params)


def with_checkpoint(mesh, mine, dies):
    passes = []

    def batches():
        passes.append(1)
        if dies and len(passes) == 4:
            os.kill(os.getpid(), 9)
        yield X[mine], Y[mine]

    report("params", jaxgd.fit_batches(batches, "logistic", mesh=mesh, checkpoint="fit.ckpt").params)
    report("passes", len(passes))


if __name__ == "__main__":
    job, address, count, index = sys.argv[1], f"127.0.0.1:{sys.argv[2]}", int(sys.argv[3]), int(sys.argv[4])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 if count == 1 else 1)
    if count > 1:
        jax.distributed.initialize(
            address,
            count,
            index,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=10 if job == "dies" else 100,
        )
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    mine = slice(None) if count == 1 else slice(3000, None) if index else slice(3000)
    if job == "fits":
        fits(mesh, mine, index)
    elif job == "cores":
        on_other_cores(mesh, index)
    else:
        with_checkpoint(mesh, mine, dies=job == "dies" and index == 1)
