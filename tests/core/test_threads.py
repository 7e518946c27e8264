import threading
import time

from rwrl_data.support.threads import ReadAhead, mapped


def test_closing_waits_for_a_running_job_also_on_a_worker():
    def close_during_a_job(_):
        jobs, begun, ended = ReadAhead(threads=1, depth=1), threading.Event(), []

        def slow():
            begun.set()
            time.sleep(0.1)
            ended.append(True)

        jobs.result(0, lambda number: slow if number else int)
        begun.wait()
        jobs.close()
        return bool(ended)

    assert mapped(close_during_a_job, range(3), threads=2) == [True] * 3
