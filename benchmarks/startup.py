"""How long a user waits for us, and not for the model: the whole command against GEPA, and against an earlier release.

python -m benchmarks.startup --earlier CHECKOUT

The student and the teacher are stand-ins on loopback. GEPA's evaluation runs in as many threads as our calls do.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.scale import timed, write_rows
from evaluate.models import HostedModel
from evaluate.models.meter import MeteredModel
from evaluate.tasks.vqa import Vqa
from optimize.learning.protocol import Hyperparameters, Problem
from optimize.scoring import Evaluator
from optimize.strategies.direct import Prompt
from pipelines.cluster.start import cluster
from tests import jargon
from tests.commands import hosted
from tests.scripted import Endpoint, completion, texts_of, world_endpoint

_SECONDS_A_CALL = 0.5


def against_gepa(folder: Path) -> None:
    from benchmarks.gepa_adapter import optimise

    respond = jargon.endpoint()
    file = jargon.write_jargon(folder, photos=35)

    def slowly(body: dict) -> tuple[int, dict]:
        time.sleep(_SECONDS_A_CALL)
        if "Generated Outputs" in texts_of(body)[-1] or "Feedback" in texts_of(body)[-1]:  # GEPA's reflection
            word = list(jargon.MEANINGS)[len(server.bodies) % len(jargon.MEANINGS)]
            return 200, completion(
                f'```\n- "{word}" {jargon.MEANINGS[word]} {len(server.bodies)}\n{{instruction}}\n```'
            )
        return respond(body)

    with Endpoint(slowly) as server:
        ours, _ = timed(folder, "pipelines.optimize", f"data.path={file}", *hosted(server))
        calls = len(server.bodies)
        rows = jargon.rows_of(file)
        server.bodies.clear()
        model = HostedModel(name="m", base_url=server.url)
        prompt = Prompt(template=Vqa().frames[0])
        splits = ([row for row in rows if row.split == name] for name in ("train", "validation"))
        evaluator = Evaluator(Vqa(), MeteredModel(model))
        problem = Problem(Hyperparameters(prompt=prompt), evaluator, model, *splits, lambda: calls - len(server.bodies))
        began = time.perf_counter()
        optimise(problem, prompt, reflections=calls)
        theirs = time.perf_counter() - began
        began = time.perf_counter()
        with cluster(None):
            ray = time.perf_counter() - began
        print(f"{len(rows)} rows. Ours: {calls} calls in {ours:.1f} s. GEPA: {len(server.bodies)} in {theirs:.1f} s.")
        print(f"Ray's start takes {ray:.1f} s, so the ratio is {ours / (theirs + ray):.2f}.")


def against_earlier(folder: Path, checkout: Path) -> None:
    seconds = []
    for name, source in (("earlier", {"source": checkout}), ("today", {})):
        (folder / name).mkdir()
        with Endpoint(world_endpoint(extras=True)) as server:
            data = write_rows(folder / name, 1000, 3)
            seconds.append(timed(folder / name, "pipelines.optimize", data, *hosted(server), **source)[0])
            print(f"{name}: {len(server.bodies)} calls that are answered at once, in {seconds[-1]:.1f} s")
    print(f"The ratio is {seconds[1] / seconds[0]:.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--earlier", type=Path, help="a checkout of another release, whose packages are installed")
    earlier = parser.parse_args().earlier
    with tempfile.TemporaryDirectory() as scratch:
        against_gepa(Path(scratch))
        if earlier:
            against_earlier(Path(scratch), earlier.absolute())


if __name__ == "__main__":
    main()
