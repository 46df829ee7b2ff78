"""What the image holds, and how it behaves as a container."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.image.build import NAME
from tests.policy.signature.keys import make_identity
from tests.support import tools
from tests.support.command import Exit, run, tree, write_tree
from tests.support.minio import is_download, mc_program
from tests.support.proxy import Stall

pytestmark = pytest.mark.image

ENTRYPOINT = "/storage-initializer/scripts/initializer-entrypoint"


def test_the_controllers_defaults_fit(image):
    assert (image.config["Entrypoint"], image.config["User"]) == ([ENTRYPOINT], "1000:1000")
    assert not image.config.get("Cmd")


def test_the_size(buildah, image, capsys):
    *base, ours = buildah.compressed_layer_sizes()
    unpacked = int(tools.call("du", "--summarize", "--bytes", image.root).split()[0])
    with capsys.disabled():
        print(f"\ncompressed: base {sum(base) / 1e6:.0f} MB, ours {ours / 1e6:.0f} MB", end="; ")
        print(f"unpacked: {unpacked / 1e6:.0f} MB")
    assert ours < 70e6
    assert not (image.root / "usr/bin/gcc").exists()


def test_the_root_is_really_read_only(image):
    code = "import os; print(os.getpid(), os.getuid(), os.statvfs('/tmp').f_flag & os.ST_RDONLY)"
    assert image.python(code, user="8888").ok().stdout == "1 8888 1\n"


def test_a_missing_volume_is_named(image, bucket):
    bucket.put({"m/a.txt": b"a"})
    image.run(bucket.uri("m"), "/mnt/models", env=bucket.env()).fails(Exit.BAD_DESTINATION, "/mnt/models")


_IMPORT_EVERYTHING = """
import ast, importlib, os, pathlib, sys, initializer
for file in pathlib.Path(initializer.__file__).parent.rglob("*.py"):
    parts = file.relative_to(pathlib.Path(initializer.__file__).parents[1]).with_suffix("").parts
    names = [".".join(parts).removesuffix(".__init__").removesuffix(".__main__")]
    # Most libraries are imported inside the function that needs them.
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module)
    for name in names:
        # One is for type checkers, and the other for a later Python.
        if not name.startswith(("_typeshed", "compression")):
            importlib.import_module(name)
assert {"gssapi", "blake3", "botocore"} <= set(sys.modules)
cached = [getattr(module, "__cached__", None) for module in list(sys.modules.values())]
print([path for path in cached if path and not os.path.exists(path)])
"""


def test_every_source_imports_from_compiled_bytecode(image):
    assert image.python(_IMPORT_EVERYTHING, user="8888").ok().stdout == "[]\n"


_CREDENTIAL_CLIENTS = r"""
import inspect, re, botocore.credentials, botocore.session, botocore.tokens
source = inspect.getsource(botocore.credentials) + inspect.getsource(botocore.tokens)
for service in sorted(set(re.findall(r"(?:client_creator|create_client)\(\s*['\"]([\w-]+)", source))):
    botocore.session.Session().get_service_model(service)
    print(service)
"""


def test_botocore_keeps_every_service_that_its_credentials_need(image):
    assert {"sts", "sso"} <= set(image.python(_CREDENTIAL_CLIENTS).ok().stdout.split())


_OUR_SERVICES = """
from initializer.sources.s3.sdk_data import shared_loader
for service in shared_loader().list_available_services("service-2"):
    shared_loader().load_service_model(service, "service-2")
    print(service)
"""


def test_botocore_keeps_every_service_that_we_may_call(image):
    assert {"s3", "ecr"} <= set(image.python(_OUR_SERVICES).ok().stdout.split())


def test_every_data_file_of_the_package_is_there(image):
    (installed,) = image.root.glob("opt/venv/lib/*/site-packages/initializer")
    data = {path for path in tree(tools.ROOT / "initializer") if not path.endswith((".py", ".pyc"))}
    assert {"discovery/images.toml"} <= data <= tree(installed).keys()


def test_pycurl_uses_the_libcurl_that_the_build_asked_for(image):
    program = "import pycurl; print(*(line for line in open('/proc/self/maps') if '/libcurl' in line))"
    mapped = image.python(program, user="8888").ok().stdout
    assert "/libcurl" in mapped
    assert ("/opt/venv/" in mapped) == (os.environ.get("TEST_LIBCURL", "bundled") == "bundled")


def test_a_pods_python_variables_are_ignored(image, tmp_path):
    shadow = write_tree(tmp_path / "shadow", {"json.py": b"raise SystemExit(99)"})
    env = {"PYTHONPATH": "/mnt/models", "PYTHONHOME": "/mnt/models"}
    image.run("--version", env=env, read_only={"/mnt/models": shadow}).ok()


def test_sigterm_ends_pid_1(image, bucket, proxy, volumes):
    bucket.put({"m/a.txt": b"a"})
    stall = proxy.add(Stall(), is_download)
    with image.start(bucket.uri("m"), "/mnt/models", env=bucket.env(proxy.url), volumes=volumes) as running:
        tools.wait_until(lambda: stall.hits or running.finished, "the download")
        outer = running.process.pid
        os.kill(int(Path(f"/proc/{outer}/task/{outer}/children").read_text()), signal.SIGTERM)
        assert running.wait().code == 143


def test_a_signed_model(image, model_signer, bucket, volumes, tmp_path):
    author, model = make_identity(tmp_path), write_tree(tmp_path / "source", {"a.txt": b"a"})
    model_signer.with_key(model, author)
    bucket.put(tree(model), "m")
    env = bucket.env() | {"STORAGE_SIGNATURE_KEY": author.public.read_text()}
    image.run(bucket.uri("m"), "/mnt/models", env=env, volumes=volumes).ok("signature verified")


def test_kfservings_derived_image_carries_its_options(buildah, bucket, dest, volumes):
    options = (f"--build-arg=IMAGE={NAME}", "--build-arg=STORAGE_SERVER=pytorchserver")
    buildah("build", *options, "--tag", "localhost/derived:test", tools.ROOT / "k8s/kfserving")
    bucket.put({"m/cifar10.py": b"class Net:\n    pass\n"})
    env = bucket.env() | {"AWS_EC2_METADATA_DISABLED": "true"}
    command = [*buildah.command, "run", "--isolation=chroot", f"--volume={dest}:/mnt/models"]
    command += [f"--env={name}={value}" for name, value in env.items()]
    command += [buildah("from", "localhost/derived:test"), "storage-initializer"]
    run(bucket.uri("m"), "/mnt/models", command=command).fails(Exit.BAD_LAYOUT, "model.pt")


def test_the_compose_services_in_order(image, compose_services, minio, dest, volumes, tmp_path):
    def environment(name):
        variables = compose_services[name]["environment"]
        return {key: value.replace("minio:9000", minio.address) for key, value in variables.items()}

    user, password = (environment("minio")[f"MINIO_ROOT_{part}"] for part in ("USER", "PASSWORD"))
    minio.mc("admin", "user", "add", "local", user, password)
    minio.mc("admin", "policy", "attach", "local", "readwrite", "--user", user)
    shell = {"PATH": f"{mc_program().parent}:{os.defpath}", "HOME": str(tmp_path)}
    tools.call(*compose_services["upload"]["entrypoint"], env=environment("upload") | shell)
    image.run(*compose_services["download"]["command"], env=environment("download"), volumes=volumes).ok()
    image.run(*compose_services["verify"]["command"], volumes=volumes).ok()
    assert {path: len(data) for path, data in tree(dest).items()} == {
        "config.json": 17,
        "weights.bin": 20_000_000,
    }


def test_every_locked_dependency_has_an_arm64_wheel(tmp_path):
    """gssapi has no wheel anywhere, and the Dockerfile compiles it."""
    locked = (tools.ROOT / "requirements/runtime.txt").read_text()
    (tmp_path / "wheels.txt").write_text(re.sub(r"(?m)^gssapi==.*\n(?: .*\n)*", "", locked))
    platform = ("--python-platform=aarch64-manylinux_2_36", "--python-version=3.11", "--only-binary=:all:")
    requirements = ("--no-deps", "--require-hashes", f"--requirements={tmp_path / 'wheels.txt'}")
    tools.uv("pip", "install", f"--target={tmp_path}", *platform, *requirements)
    assert list(tmp_path.glob("pydantic_core/*aarch64*.so"))
