import os
import uuid

import fsspec
import pytest


@pytest.fixture(scope="module")
def s3():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {"ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()), "EC2_METADATA_DISABLED": "true"}
        settings |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("no_proxy", "127.0.0.1")
        fsspec.filesystem("s3").mkdir("kernels")
        yield "s3://kernels"
        # moto keeps its buckets for as long as the process lives.
        fsspec.filesystem("s3").rm("kernels", recursive=True)
    server.stop()
    # fsspec would give the next module a client of this server.
    fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture(params=["s3", "folder"])
def url(request, tmp_path):
    root = request.getfixturevalue("s3") if request.param == "s3" else tmp_path
    return f"{root}/it's é {uuid.uuid4().hex}"
