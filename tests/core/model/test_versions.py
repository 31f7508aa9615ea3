"""The versions of a model directory, with files that have valid digests and no network."""

import contextlib
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agcn_core.errors import AgcnError
from agcn_core.lifecycle.listing import list_versions
from agcn_core.model.directory import compute_digest, read_manifest, read_verified_file
from agcn_core.model.versions import ModelVersions


@pytest.fixture(scope="module")
def write_model(trained_shop):
    manifest = json.loads((trained_shop / "models/feed/model.json").read_text())

    def write(directory, name):
        directory.mkdir(parents=True, exist_ok=True)
        digests = dict.fromkeys(["model.onnx", "vocabulary.npz"], compute_digest(name.encode()))
        for file in digests:
            (directory / file).write_text(name)
        (directory / "model.json").write_text(json.dumps(manifest | {"digests": digests}))
        return directory

    return write


def read_live_name(directory):
    path = ModelVersions(directory).resolve_live_path()
    return read_verified_file(path, read_manifest(path), "model.onnx").decode()


def publish(directory, model, keep_count=10, is_promoted=True, used_paths=()):
    with (versions := ModelVersions(directory)).lock():
        number = versions.add_version(model)
        if is_promoted:
            versions.promote(number)
        versions.prune(keep_count, used_paths)


def roll_back(directory):
    with (versions := ModelVersions(directory)).lock():
        versions.roll_back(versions.find_previous_number())


def test_unversioned_directory_becomes_the_first_version(tmp_path, write_model):
    directory = write_model(tmp_path / "feed", "released")
    assert [(entry.version, entry.live) for entry in list_versions(directory)] == [(1, True)]
    publish(directory, write_model(tmp_path / "new", "new"))
    assert [(entry.version, entry.live) for entry in list_versions(directory)] == [(1, False), (2, True)]
    assert (directory / "model.onnx").read_text() == "new"
    roll_back(directory)
    assert read_live_name(directory) == (directory / "model.onnx").read_text() == "released"


def test_files_copied_over_a_directory_go_live_and_are_kept(tmp_path, write_model):
    publish(directory := tmp_path / "feed", write_model(tmp_path / "a", "a"))
    assert read_live_name(write_model(directory, "copied")) == "copied"
    publish(directory, write_model(tmp_path / "b", "b"))
    roll_back(directory)
    assert read_live_name(directory) == "copied"


@settings(max_examples=40)
@given(st.lists(st.sampled_from(["train", "fail", "rollback"]) | st.integers(1, 4), max_size=12))
def test_rollback_follows_a_stack_of_promotions(tmp_path_factory, write_model, steps):
    directory, stack, count = tmp_path_factory.mktemp("stack") / "feed", [], 0
    for step in steps:
        if step in ("train", "fail"):
            count += 1
            publish(directory, write_model(directory.with_name("new"), str(count)), 20, step == "train")
            stack += [count] * (step == "train")
        elif step == "rollback" and len(stack) > 1:
            roll_back(directory)
            stack.pop()
        elif step in range(1, count + 1):
            publish(directory, directory / f"versions/{step}", 20)
            stack += [step] * (stack[-1:] != [step])
        versions = ModelVersions(directory)
        assert (versions.find_previous_number(), versions.find_live_number()) == (None, None, *stack)[-2:]
        assert versions.awaits_first_model == (not stack)


def test_prune_keeps_the_newest_the_live_the_previous_and_pinned_versions(tmp_path, write_model):
    directory = tmp_path / "feed"
    for number in range(1, 10):
        publish(directory, write_model(tmp_path / "new", str(number)), 2, number <= 4, [directory / "versions/1"])
    assert ModelVersions(directory).list_numbers() == [1, 3, 4, 8, 9]


def test_damaged_version_is_not_promoted_and_no_version_is_written_to(tmp_path, write_model):
    for name in "ab":
        publish(directory := tmp_path / "feed", write_model(tmp_path / name, name))
    (directory / "versions/1/model.onnx").write_text("damaged")
    with pytest.raises(AgcnError, match="missing or damaged"):
        roll_back(directory)
    assert read_live_name(directory) == "b"
    with pytest.raises(AgcnError, match="one immutable version"):
        publish(directory / "versions/2", tmp_path / "a")


def kill_at_call(call_index):
    """Make this process kill itself before its `call_index`-th change to a directory."""
    calls = itertools.count()

    def wrap(function):
        def call(*arguments, **options):
            if next(calls) == call_index:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for name in ("replace", "rename", "mkdir", "unlink", "rmdir", "fsync"):
        setattr(os, name, wrap(getattr(os, name)))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("operation", ["adopt", "publish", "rollback"])
def test_switch_survives_sigkill_at_every_step(tmp_path, write_model, operation):
    original, new = write_model(tmp_path / "original", "b"), write_model(tmp_path / "new", "c")
    if operation != "adopt":
        original = tmp_path / "versioned"
        for name in "xab":
            publish(original, write_model(tmp_path / name, name))
    expected, live_names = "a" if operation == "rollback" else "c", []
    run_operation = roll_back if operation == "rollback" else lambda directory: publish(directory, new, 1)
    for call_index in itertools.count():
        directory = Path(shutil.copytree(original, tmp_path / str(call_index)))
        if not (pid := os.fork()):
            with contextlib.suppress(BaseException):
                kill_at_call(call_index)
                run_operation(directory)
                os._exit(0)
            os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        live_names.append(read_live_name(directory))
        if live_names[-1] != expected:
            run_operation(directory)
        assert read_live_name(directory) == expected
        roll_back(directory)
        assert read_live_name(directory) == ("x" if operation == "rollback" else "b")
        if status == 0:
            break
    assert [name for name, _ in itertools.groupby(live_names)] == ["b", expected] and len(live_names) > 8
