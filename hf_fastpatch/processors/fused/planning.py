"""Turns a call's frames and settings into a job, or into a clear refusal."""

from collections.abc import Sequence

from ...plan.plans import Frame
from ..call import Call
from .job import Job
from .patches import plan_patch_job
from .planes import plan_planar_job
from .settings import Settings


def plan_job(call: Call, settings: Settings, videos: Sequence[Sequence[Frame]]) -> Job:
    return (plan_planar_job if settings.layout.planar else plan_patch_job)(call, settings, videos)
