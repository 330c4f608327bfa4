"""Interrupts a call at each place where Python may run a signal's handler."""

import sys
from itertools import count


def interrupt_everywhere(call, ours_only=False):
    """Yields after each interrupted run, while its traceback is still alive, as in a notebook."""

    def counts(code):
        if ours_only:  # upstream's own functions are far too many
            is_ours = "hf_fastpatch" in code.co_filename or "contextlib" in code.co_filename
            return is_ours and code.co_name not in ("__del__", "<genexpr>")
        return code is not interrupt_everywhere.__code__

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and counts(frame.f_code) and next(events) == moment:
            raise KeyboardInterrupt

    for moment in count():
        events = count()
        try:
            sys.setprofile(interrupt)
            call()
        except KeyboardInterrupt:
            sys.setprofile(None)
            yield
        finally:
            sys.setprofile(None)
        if next(events) <= moment:
            assert moment, "nothing was interrupted"
            return
