import pytest
from jobs import Jobs
from project import Project

from convnet.parallel import launcher


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    """Returns a project without dropout, whose masks each rank draws for itself."""
    monkeypatch.chdir(tmp_path)
    project = Project(capsys)
    project.edit("net.pbtxt", "dropprob: 0.1", "")
    return project


@pytest.fixture
def jobs(project, request):
    """Uses the transport of --devices, unless the test has a mark from jobs.py that asks for MPI."""
    mpiexec = None
    if getattr(request, "param", "local") == "mpi" and not (mpiexec := launcher.find_mpiexec()):
        pytest.skip("needs mpi4py and mpiexec")
    jobs = Jobs(mpiexec)
    yield jobs
    jobs.stop()
