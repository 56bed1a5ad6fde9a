"""Lazy mode. Work runs immediately, but mark_step must come before each forward pass and optimizer step."""

import os

from stand_in import require
from stand_in.watch import WATCH, used

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

LAZY = os.environ.get("PT_HPU_LAZY_MODE") != "0"


def mark_step(device_str="", sync=False):
    require(LAZY, "mark_step does nothing in eager mode")
    used.add("mark_step")
    WATCH.queued = None


def require_mark_steps():
    enter = torch.autocast.__enter__

    def enter_forward(self):
        if self._enabled and not torch.is_autocast_enabled("cpu") and torch._C._current_graph_task_id() == -1:
            _begin("a forward pass")
        return enter(self)

    torch.autocast.__enter__ = enter_forward
    register_optimizer_step_pre_hook(lambda *_: _begin("an optimizer step", may_follow="an optimizer step"))
    register_optimizer_step_post_hook(lambda *_: setattr(WATCH, "queued", "an optimizer step"))


def _begin(part, may_follow=None):
    if WATCH.clock_runs:  # Outside the timed region a copy to the host may end the graph, which a CPU cannot show.
        require(WATCH.queued in (None, may_follow), f"no mark_step between {WATCH.queued} and {part}")
    WATCH.queued = part
