"""A job that is stopped, or loses a rank, ends in bounded time and goes on to the same losses."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import HuggingFaceStorageWriter
from tqdm import tqdm

from support.ranks import run_ranks
from support.runs import SHORT, alone, assert_follows, checkpoints, command, losses
from warpsmith.cli import main
from warpsmith.train import metrics
from warpsmith.train.trainer import Trainer

pytestmark = pytest.mark.usefixtures("run_folder")

START = ("train", *SHORT, "--device", "cpu", "--batch-size", 2)


def _during_step_4(action):
    """Between two layers of its backward pass."""
    accumulate = Trainer._accumulate_gradients

    def hooked(trainer, batches):
        if trainer.step == 3:
            trainer.model.model.layers[0].register_forward_hook(
                lambda _layer, _inputs, output: output.register_hook(lambda _: action()) and None
            )
        return accumulate(trainer, batches)

    Trainer._accumulate_gradients = hooked


def _during_the_second_save(action):
    """When the rank's file is half written."""
    write = HuggingFaceStorageWriter.write_data

    def hooked(writer, plan, planner):
        written = write(writer, plan, planner)
        if Path("run/checkpoint-000002").exists():
            (path,) = Path(writer.path).glob(f"shard-{dist.get_rank() + 1:05d}-*")
            os.truncate(path, path.stat().st_size // 2)
            action()
        return written

    HuggingFaceStorageWriter.write_data = hooked


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _stall():
    while not Path("printed").exists():
        time.sleep(0.05)
    _die()


def _fail(moment, action, victim, flags):
    if dist.get_rank() == victim:
        globals()[moment](globals()[action])
    status, printed = alone(*START, "--out", "run", *flags)
    Path("text").write_text(printed)
    Path("text").rename("printed")
    os._exit(status)


def _assert_goes_on():
    assert [name for name in checkpoints("run") if name[0] != "."] == ["checkpoint-000002"]
    command("train", "--resume", "run", "--device", "cpu", "--steps", 4)
    assert checkpoints("run") == ["checkpoint-000002", "checkpoint-000004"]
    command(*START, "--grad-accum", 2, "--save-every", 0, "--out", "whole")
    assert_follows("run", "whole")


@pytest.mark.parametrize(
    ("moment", "action", "victim", "flags", "cause"),
    [
        ("_during_step_4", "_die", 0, (), "by peer"),
        ("_during_the_second_save", "_die", 1, (), "by peer"),
        ("_during_the_second_save", "_die", 0, (), "by peer"),
        ("_during_step_4", "_stall", 1, ("--timeout", 5), "Timed out waiting 5000ms"),
    ],
)
def test_losing_a_rank_ends_the_job_and_the_last_checkpoint_resumes(moment, action, victim, flags, cause):
    """No launcher helps here, and the harness gives up long before PyTorch's own timeout would."""
    codes = [-signal.SIGKILL if rank == victim else 1 for rank in range(2)]
    run_ranks(_fail, 2, "cpu", codes, moment=moment, action=action, victim=victim, flags=flags)
    printed = Path("printed").read_text()
    assert f"rank {1 - victim}: another rank has died, or is later than --timeout" in printed
    assert cause in printed
    _assert_goes_on()


def _fill_the_disk_of_rank_1():
    command(*START, "--steps", 2, "--out", "run")
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    printed = command("train", "--resume", "run", "--device", "cpu", "--steps", 4, status=1)
    assert printed.count("earlier checkpoints are whole: on rank 1, [Errno 27] File too large") == 1
    assert checkpoints("run") == ["checkpoint-000002"]
    assert command(*START, "--lr", 1e18, "--steps", 20, "--out", "wild", status=1).count("Try a lower --lr") == 1


def test_a_full_disk_on_one_rank_or_a_wild_loss_ends_the_job_with_one_message():
    run_ranks(_fill_the_disk_of_rank_1, 2)
    _assert_goes_on()


def _run_out_of_memory():
    raise torch.OutOfMemoryError("Tried to allocate 1 TiB")


def _fail_alone():
    if dist.get_rank() == 1:
        _during_step_4(_run_out_of_memory)
    status, printed = alone(*START, "--out", "run")
    assert ("rank 0: another rank has died", "rank 1: the GPU is out of memory")[dist.get_rank()] in printed
    os._exit(10 + status)


def test_an_error_within_a_step_is_told_by_its_rank():
    run_ranks(_fail_alone, 2, "cpu", [11, 11])


@pytest.mark.ranks(2)
def test_a_signal_to_one_rank_stops_all_at_that_step_and_saves():
    if dist.get_rank() == 1:
        _during_step_4(lambda: signal.raise_signal(signal.SIGINT))
    printed = command(*START, "--steps", 9, "--save-every", 9, "--replicate", 2, "--out", "run", status=130)
    advice = "Go on with: torchrun --nproc-per-node 2 -m warpsmith train --resume run --replicate 2"
    assert printed.count(f"Stopped at step 4. {advice}\n") == 1
    assert checkpoints("run") == ["checkpoint-000004"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("connect", [os.pipe, os.openpty], ids=["tee", "terminal"])
def test_a_job_whose_output_has_gone_still_saves(connect):
    reader, writer = connect()

    def hang_up():
        os.close(reader)
        signal.raise_signal(signal.SIGINT)

    _during_step_4(hang_up)
    flags = *START, "--steps", 9, "--save-every", 9, "--no-charts", "--out", "run"
    every_step = mock.patch.object(metrics, "tqdm", lambda **options: tqdm(**options | {"mininterval": 0}))
    with (
        os.fdopen(writer, "w") as out,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(out),
        every_step,
    ):
        assert main([*map(str, flags)]) == 130
    dist.barrier()
    assert checkpoints("run") == ["checkpoint-000004"]


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def _torchrun(ranks, *arguments):
    address = "--master-addr", "127.0.0.1", "--master-port", _free_port()
    words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, "-m", "warpsmith"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*map(str, (*words, *arguments))], env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()  # It takes its ranks with it.


def _wait_for(process, condition):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def test_torchrun_needs_no_arguments_and_a_signal_to_it_saves():
    with _torchrun(2, "train") as process:
        _wait_for(process, lambda: any(path.stat().st_size for path in Path("runs").glob("*/metrics.jsonl")))
        process.terminate()
        printed = process.communicate(timeout=120)[0]
    (run,) = Path("runs").iterdir()
    step = len(losses(run))
    assert checkpoints(run) == [f"checkpoint-{step:06d}"]
    for text in ("Job: 2 ranks on", "2 data ranks x 1 x 8 x 128 tokens", "| 0/200", f"Stopped at step {step}."):
        assert printed.count(text) == 1, printed


def _fail_with_a_group_of_its_own(port):
    rank = dist.get_rank()
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if rank == 1:
        _during_step_4(_die)
    with Path(f"rank {rank}").open("w") as file, contextlib.redirect_stderr(file):
        main([*map(str, START), "--no-charts", "--out", "run"])


def test_a_job_that_made_its_own_group_exits_when_a_rank_is_killed_and_one_rank_finishes_the_run():
    run_ranks(_fail_with_a_group_of_its_own, 2, "cpu", [1, -signal.SIGKILL], port=_free_port())
    assert "rank 0: another rank has died" in Path("rank 0").read_text()
    run_ranks(_assert_goes_on, 1)
    assert Path("run/checkpoint-000004/model.safetensors").is_file()
