"""`floor.py PORT CA FOLDER_URL_PATH DEST COUNT NAME_FORMAT [--sdk]`: TLS, SHA-256, write and sync.

One connection, with no listing, signing or store checksum. It waits for the server and the
disk in turn, so only its CPU time counts. That is an estimate of the least work and not a bound, since
another TLS library may be cheaper. With --sdk, it first makes an S3 client, as any tool must that lets
botocore resolve its configuration.
"""

import hashlib
import os
import socket
import ssl
import sys

port, ca, folder, dest, count, name_format = sys.argv[1:7]
if "--sdk" in sys.argv:
    import gc

    gc.disable()
    import botocore.session

    botocore.session.get_session().create_client("s3")
context = ssl.create_default_context(cafile=ca)
server = context.wrap_socket(socket.create_connection(("127.0.0.1", int(port))), server_hostname="127.0.0.1")
buffer = memoryview(bytearray(2**18))

for number in range(int(count)):
    name = name_format.format(number)
    server.sendall(f"GET {folder}/{name} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n".encode())
    received = b""
    while b"\r\n\r\n" not in received:
        received += server.recv(2**14) or sys.exit("the server hung up")
    head, _, start = received.partition(b"\r\n\r\n")
    left = int(head.lower().partition(b"content-length:")[2].split()[0]) - len(start)
    digest = hashlib.sha256(start)
    file = os.open(f"{dest}/{name}", os.O_WRONLY | os.O_CREAT, 0o644)
    os.write(file, start)
    while left:
        filled, wanted = 0, min(left, len(buffer))
        while filled < wanted:
            filled += server.read(wanted - filled, buffer[filled:]) or sys.exit("the server hung up")
        digest.update(buffer[:filled])
        os.write(file, buffer[:filled])
        left -= filled
    digest.hexdigest()
    if buffer.nbytes < os.fstat(file).st_size:
        os.fsync(file)
    os.close(file)
os.sync()
# As the command does, since freeing every object would only add to the time.
os._exit(0)
