"""What a framework is doing, by the names of its own functions."""

import functools
import re

from dbgext.protocol.places import Frame, Stack

_NAMES = {
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
    "lightning_fabric": "Lightning",
    "torchmetrics": "torchmetrics",
    "transformers": "transformers",
    "accelerate": "accelerate",
    "datasets": "datasets",
    "deepspeed": "DeepSpeed",
    "torchtitan": "torchtitan",
    "megatron": "Megatron",
}
# The last two are mostly run from a clone. A user's own `datasets` folder is no framework.
_FOLDER = re.compile(rf"-packages/({'|'.join(_NAMES)})/|/(torchtitan|megatron)/")
# The first that is on the stack wins: a pattern for `module.function`, and the words.
_ACTIVITIES = (
    (r"(tqdm_|rich_)?progress(_bar)?\.get_metrics", "syncing logged metrics for the progress bar"),
    (r"result\.(compute|update|log)|module\.log(_dict)?", "syncing a logged metric"),
    (r"metric\.(sync|_sync_dist|compute|wrapped_func)", "syncing a metric"),
    (r"early_stopping\..*", "deciding whether to stop early"),
    (
        r".*\._?save(_\w*(checkpoint|state|model|pretrained)\w*)|(model_)?checkpoint\.(save|on_\w+)",
        "saving a checkpoint",
    ),
    (
        r".*\._?(load|restore)_\w*(checkpoint|state|model)\w*|checkpoint\.load|.*\.from_pretrained",
        "loading a checkpoint",
    ),
    (r"evaluation_loop\..*|.*\.(_?evaluate\w*|evaluation_loop|validate|predict)", "evaluating"),
    (r".*\.(_maybe_log_save_evaluate|training_log)", "logging"),
    (r".*\.((local_)?main_process_first|_goes_first)", "letting the main process go first"),
    (r"arrow_dataset\.(map|filter)", "mapping a dataset"),
    (r"(load\.load_dataset|builder\.download_and_prepare)", "preparing a dataset"),
    (r".*\.(gather|gather_for_metrics|gather_object|pad_across_processes)", "gathering from all ranks"),
    (r".*\.wait_for_everyone", "waiting for everyone"),
    (r".*\.(_?teardown|_finalize_training|end_training|_call_teardown_hook)|fit_loop\.on_run_end", "ending training"),
    (r"fit_loop\.on_advance_end", "ending an epoch"),
)
_MAIN_LOOPS = ("fit_loop.advance", "trainer._inner_training_loop")


@functools.lru_cache(maxsize=4096)
def framework_of(file: str) -> str | None:
    found = _FOLDER.search(file)
    return _NAMES[found[1] or found[2]] if found else None


def activity(stack: Stack) -> str | None:
    """Such as `Lightning, saving a checkpoint`."""
    known = [(found, frame) for frame in stack if (found := _activity_of(frame))]
    if not known:
        return None
    (_, words), frame = min(known, key=lambda each: each[0])
    return f"{framework_of(frame.file)}, {words}"


def main_loop(stack: Stack) -> str | None:
    """For want of anything more exact."""
    loops = (frame for frame in stack if _name(frame) in _MAIN_LOOPS and framework_of(frame.file))
    return next((f"{framework_of(frame.file)}, training" for frame in loops), None)


def inside(frame: Frame) -> str:
    """A library's file as its package knows it: `lightning/pytorch/loops/fit_loop.py:216`."""
    found = _FOLDER.search(frame.file)
    start = found.start(1 if found[1] else 2) if found else frame.file.rfind("/") + 1
    return f"{frame.file[start:]}:{frame.line}"


@functools.lru_cache(maxsize=4096)
def _activity_of(frame: Frame) -> tuple[int, str] | None:
    name = _name(frame)
    matches = ((index, words) for index, (pattern, words) in enumerate(_ACTIVITIES) if re.fullmatch(pattern, name))
    return next(matches, None) if framework_of(frame.file) else None


def _name(frame: Frame) -> str:
    return f"{frame.file.rpartition('/')[2].removesuffix('.py')}.{frame.function}"
