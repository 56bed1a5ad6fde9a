"""Lazy mode. Work is done at once, but what a Gaudi would have queued must be marked before the next part begins."""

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


def demand_marks():
    enter = torch.autocast.__enter__

    def enter_forward(self):
        if self._enabled and not torch.is_autocast_enabled("cpu") and torch._C._current_graph_task_id() == -1:
            _begin("a forward pass")
        return enter(self)

    torch.autocast.__enter__ = enter_forward
    register_optimizer_step_pre_hook(lambda *_: _begin("an optimizer step", may_follow="an optimizer step"))
    register_optimizer_step_post_hook(lambda *_: setattr(WATCH, "queued", "an optimizer step"))


def _begin(part, may_follow=None):
    if WATCH.clock_runs:  # Elsewhere a copy to the host may have ended the graph, and no CPU would show that.
        require(WATCH.queued in (None, may_follow), f"no mark_step between {WATCH.queued} and {part}")
    WATCH.queued = part
