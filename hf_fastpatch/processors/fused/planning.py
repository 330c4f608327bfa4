"""Turns a call's inputs and settings into a job, or into a clear refusal."""

from ..call import Call
from ..inputs import images, videos
from .job import Job
from .patches import plan_patches
from .planes import plan_planes
from .settings import Settings


def plan_call(call: Call, settings: Settings) -> Job:
    plan = plan_planes if call.state.family.planar else plan_patches
    if not call.state.family.is_video:
        return plan(call, settings, images.frames_of(call))
    asked = settings.sampling
    clips, metadata = videos.sample_frames(
        call, asked["video_metadata"], asked["sample_indices_fn"]
    )
    job = plan(call, settings, clips)
    job.metadata = metadata if asked["return_metadata"] else None
    are_files = not any(isinstance(video, list) for video in call.inputs)
    if are_files and len(clips) > 1 and job.was_too_short:
        raise ValueError(
            f"{clips[0][0].name.rpartition(',')[0]} and the other files hold one frame each; "
            "if they are the frames of one video, nest them three deep: "
            "videos=[[[first, second, ...]]]"
        )
    return job
