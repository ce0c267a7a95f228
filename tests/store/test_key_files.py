"""keygen, and the key files that --sign and --trust take."""

import base64
import hashlib
import os
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import kernelforge
from kernelforge import ArgumentError, CacheError
from tests.helpers import cli, cli_json, contents, python

PEM = serialization.Encoding.PEM


@pytest.fixture
def pair(tmp_path):
    cli("keygen", tmp_path / "team")
    return tmp_path / "team.key", tmp_path / "team.pub"


@pytest.fixture
def bundle(seeded, pair, tmp_path):
    cli("export", tmp_path / "bundle", "--sign", pair[0], "--cache", seeded)
    return tmp_path / "bundle"


def secret_of(private):
    return private.read_text().splitlines()[1]


@pytest.mark.parametrize("umask", [0, 0o022, 0o077])
def test_only_its_owner_can_read_a_new_private_key(tmp_path, umask):
    before = os.umask(umask)
    try:
        printed = cli("keygen", tmp_path / "v1.2").output
    finally:
        os.umask(before)
    assert (tmp_path / "v1.2.key").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "v1.2.pub").stat().st_mode & 0o777 == 0o644 & ~umask
    assert secret_of(tmp_path / "v1.2.key") not in printed


@pytest.mark.parametrize("taken", ["team.key", "team.pub"])
@pytest.mark.parametrize("is_link", [False, True])
def test_keygen_overwrites_nothing_and_leaves_no_half_of_a_pair(tmp_path, taken, is_link):
    if is_link:
        (tmp_path / taken).symlink_to(tmp_path / "elsewhere")
    else:
        (tmp_path / taken).write_text("mine")
    assert f"{taken} exists" in cli("keygen", tmp_path / "team", status=1).stderr
    assert os.listdir(tmp_path) == [taken]
    assert is_link or (tmp_path / taken).read_text() == "mine"


def test_keygen_writes_no_secret_where_permissions_are_ignored(tmp_path, monkeypatch):
    real = os.open

    def open_for_all(*arguments):
        os.fchmod(descriptor := real(*arguments), 0o666)
        return descriptor

    monkeypatch.setattr(os, "open", open_for_all)
    assert "keeps no permissions" in cli("keygen", tmp_path / "team", status=1).stderr
    assert contents(tmp_path) == {}


def test_keygen_names_a_bad_place(tmp_path):
    assert "No such file" in cli("keygen", tmp_path / "absent" / "team", status=1).stderr
    assert "must end in a name" in cli("keygen", f"{tmp_path}/", status=2).stderr


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_openssl_makes_keys_and_checks_signatures(seeded, tmp_path):
    def openssl(*arguments):
        return subprocess.check_output(["openssl", *arguments], cwd=tmp_path)

    openssl("genpkey", "-algorithm", "ed25519", "-out", "o.key")
    openssl("pkey", "-in", "o.key", "-pubout", "-text", "-out", "o.pub")
    done = cli_json("export", tmp_path / "bundle", "--sign", tmp_path / "o.key", "--cache", seeded)
    assert kernelforge.load(tmp_path / "bundle", trust=[tmp_path / "o.pub"]).release == done["release"]

    # As the reference page of the cache describes the format.
    key_id = hashlib.sha256(openssl("pkey", "-pubin", "-in", "o.pub", "-outform", "DER")).hexdigest()[:16]
    assert done["signers"] == [key_id]
    held = contents(tmp_path / "bundle")
    checksum = hashlib.sha256(held[f"releases/{done['release']}.json"]).hexdigest()
    (tmp_path / "message").write_text(f"kernelforge release {checksum}")
    value = held[f"signatures/{done['release']}-{key_id}.json"].split(b'"')[-2]
    (tmp_path / "value").write_bytes(bytes.fromhex(value.decode()))
    openssl("pkeyutl", "-verify", "-pubin", "-inkey", "o.pub", "-rawin", "-in", "message", "-sigfile", "value")


SAVED = {
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "no last newline": bytes.rstrip,
    "comment": lambda text: b"# the key of 2026\n\n" + text + b"\n\n",
    "indented": lambda text: b"  " + text.replace(b"\n", b"\n  "),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_key_as_people_save_it_is_the_same_key(seeded, bundle, pair, tmp_path, how):
    for path in pair:
        path.write_bytes(SAVED[how](path.read_bytes()))
    cli("export", tmp_path / "again", "--sign", pair[0], "--cache", seeded)
    assert contents(tmp_path / "again") == contents(bundle)
    assert kernelforge.load(bundle, trust=[pair[1]]).release


def test_every_key_of_a_file_is_trusted(bundle, pair, tmp_path):
    cli("keygen", tmp_path / "other")
    (tmp_path / "both.pub").write_bytes((tmp_path / "other.pub").read_bytes() + pair[1].read_bytes())
    assert kernelforge.load(bundle, trust=tmp_path / "both.pub").release


def _other_kind():
    return ec.generate_private_key(ec.SECP256R1())


BAD_PUBLIC = {
    "holds no key": lambda private, public: b"",
    "saved as ASCII or UTF-8": lambda private, public: public.decode().encode("utf-16"),
    "is damaged": lambda private, public: public[:60] + public[70:],
    "holds a private key": lambda private, public: public + private,
    "more than 64 KiB": lambda private, public: public + b"\n" * 2**16,
    "is not an Ed25519 key": lambda *_: (
        _other_kind().public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    ),
}


@pytest.mark.parametrize("cause", BAD_PUBLIC)
def test_a_bad_public_key_is_an_error_even_beside_a_good_one(bundle, pair, tmp_path, cause):
    (tmp_path / "bad.pub").write_bytes(BAD_PUBLIC[cause](*(path.read_bytes() for path in pair)))
    with pytest.raises(CacheError, match=f"bad.pub .*{cause}") as raised:
        kernelforge.load(bundle, trust=[pair[1], tmp_path / "bad.pub"], on_miss="fallback")
    assert secret_of(pair[0]) not in str(raised.value)


def _saved_as(private, form, encryption):
    return serialization.load_pem_private_key(private, None).private_bytes(PEM, form, encryption)


PKCS8, PLAIN = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
BAD_PRIVATE = {
    "holds no private keys": lambda private, public: public,
    "holds 2 private keys": lambda private, public: private * 2,
    "is damaged": lambda private, public: private[:70],
    "is encrypted": lambda private, _: _saved_as(private, PKCS8, serialization.BestAvailableEncryption(b"word")),
    "not of the form": lambda private, _: _saved_as(private, serialization.PrivateFormat.OpenSSH, PLAIN),
    "is not an Ed25519 key": lambda *_: _other_kind().private_bytes(PEM, PKCS8, PLAIN),
}


@pytest.mark.parametrize("cause", BAD_PRIVATE)
@pytest.mark.parametrize("command", ["export", "push"])
def test_a_bad_private_key_ships_nothing(seeded, pair, tmp_path, cause, command):
    (tmp_path / "bad.key").write_bytes(BAD_PRIVATE[cause](*(path.read_bytes() for path in pair)))
    printed = cli(command, tmp_path / "out", "--sign", tmp_path / "bad.key", "--cache", seeded, status=1).stderr
    assert cause in printed
    assert secret_of(pair[0])[20:40] not in printed
    assert not (tmp_path / "out").exists()


def test_a_key_in_place_of_its_path_is_not_printed(seeded, pair, tmp_path, monkeypatch):
    text = pair[0].read_text()
    for given in (text, secret_of(pair[0]), base64.b64encode(text.encode()).decode()):
        for command in (["export", tmp_path / "out", "--sign", given], ["verify", "--trust", given]):
            printed = cli(*command, "--cache", seeded, status=1).output
            assert printed == "error: a key's own text was given in place of the path of its file\n"
    monkeypatch.setenv("KERNELFORGE_TRUST", text)
    with pytest.raises(CacheError, match=r"^a key's own text"):
        kernelforge.load(seeded)
    for wrong in (text.encode(), [text.encode()], True, False, [None]):
        with pytest.raises(ArgumentError, match=r"^trust takes the paths of public keys, and this \w+ is not one$"):
            kernelforge.load(seeded, trust=wrong)


def test_cryptography_is_needed_only_where_a_key_is_given(bundle, pair, tmp_path):
    program = """
        import sys
        sys.modules["cryptography"] = None
        import kernelforge
        from kernelforge.cli import main
        bundle, public, remote, pulled = sys.argv[1:]
        kernelforge.load(bundle)
        for command in (["verify"], ["ls", "--releases"], ["push", remote]):
            try:
                main([*command, "--cache", bundle])
            except SystemExit as end:
                assert not end.code
        main(["pull", remote, "--cache", pulled], standalone_mode=False)
        try:
            kernelforge.load(pulled, trust=[public], on_miss="fallback")
        except kernelforge.CacheError as error:
            print(error)
    """
    printed = python(program, bundle, pair[1], tmp_path / "remote", tmp_path / "pulled")
    assert "pip install 'kernelforge-aot[signing]'" in printed.splitlines()[-1]
    assert kernelforge.load(tmp_path / "pulled", trust=[pair[1]]).release
