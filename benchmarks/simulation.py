"""The MSWeb run, beside a bare loop: make an encrypted store, commit once, seal and open."""

import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import sqlcipher3
from common import MSWEB_FILES, Figure, homebody, judge
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

DEVICES = 4000


def bare_loop(report_bytes):
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    key = X25519PrivateKey.generate()
    public, report = key.public_key(), bytes(report_bytes)
    with tempfile.TemporaryDirectory() as folder:
        for device in range(DEVICES):
            db = sqlcipher3.connect(f"{folder}/{device}.db", isolation_level=None)
            db.executescript(
                f"pragma key = \"x'{os.urandom(32).hex()}'\"; pragma synchronous = off;"
                "begin; create table events (item); insert into events values ('1000'); commit"
            )
            db.close()
            suite.decrypt(suite.encrypt(report, public, info=b"round"), key, info=b"round")


def bare_ms(processes, report_bytes):
    with ProcessPoolExecutor(processes) as pool:
        started = time.perf_counter()
        list(pool.map(bare_loop, [report_bytes] * processes))
        return 1000 * (time.perf_counter() - started) / (DEVICES * processes)


def main():
    run = homebody("simulate", *MSWEB_FILES, "--epsilon", 1)
    ours = 1000 * run.seconds / (run.result["devices"] + run.result["test_devices"])
    print(f"MSWeb: {run.seconds:.0f} s, {run.busy_cores:.1f} cores, {run.peak_mb:.0f} MB at peak")
    print(f"Quality: {run.result['quality']}")
    print(f"Homebody: {ours:.2f} ms a device, with start-up, fitting and evaluation")
    for processes in sorted({1, os.cpu_count()}):
        floor = bare_ms(processes, run.result["business_saw"][0]["report_bytes"])
        print(f"Bare loop on {processes} core(s): {floor:.2f} ms; ours is {ours / floor:.1f} times")
    judge(
        Figure("cost of a device, × a bare loop on as many cores", ours / floor, most=3),
        Figure("seconds for MSWeb", run.seconds),
        Figure("peak MB", run.peak_mb, most=1000),
    )


if __name__ == "__main__":
    main()
