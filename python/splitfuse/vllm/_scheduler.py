"""Keeps an image in one step on vLLM 0.32 and 0.33.

Their `disable_chunked_mm_input` still cuts an image if the chunk starts inside it, as it can after
a hit in the prefix cache. That of 0.32 also cuts an image that the chunk starts with.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


class WholeImageScheduler(Scheduler):
    def _try_schedule_encoder_inputs(
        self, request: Request, num_computed: int, num_new: int, *args: Any, **kwargs: Any
    ) -> Any:
        for feature in request.mm_features:
            image = feature.mm_position
            if image.offset <= num_computed < image.offset + image.length - num_new:
                num_new = 0  # The request waits for a step with room for the rest of the image.
        return super()._try_schedule_encoder_inputs(request, num_computed, num_new, *args, **kwargs)
