"""Running a command as a Ray job, which outlives the process that submits it."""

from collections.abc import Mapping

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from actors.launch import check_listening
from actors.private_ray import environment_with
from ecology import InputError

_ADDRESSES = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")


class Job:
    def __init__(self, address: str, command: str, environment: Mapping[str, str]) -> None:
        """Submit a shell command. The address is `auto`, a head's HOST:PORT, or a Jobs address."""
        if address != "auto":
            check_listening(address)
        try:
            # Ray's client would let these variables overrule the address.
            with environment_with({} if address == "auto" else dict.fromkeys(_ADDRESSES)):
                self._client = JobSubmissionClient(address)
            runtime_env = {"env_vars": dict(environment)} if environment else None
            self._id = self._client.submit_job(entrypoint=command, runtime_env=runtime_env)
        except (OSError, RuntimeError, ValueError, AuthenticationError) as error:
            raise InputError(f"cannot submit a job to the Ray cluster at {address}: {error}") from error

    def final_output(self) -> str | None:
        """The end of the job's output, once it is over."""
        info = self._client.get_job_info(self._id)
        if not info.status.is_terminal():
            return None
        return self._client.get_job_logs(self._id).strip().rpartition("\n")[2] or str(info.message)

    def __str__(self) -> str:
        return f"the Ray job {self._id}"
