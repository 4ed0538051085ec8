"""Records a server's replies to the documents: python -m aici_bench.extraction URL"""

import sys
from contextlib import closing

import msgspec

from aici_bench.extraction import PATH, documents
from aici_bench.live import Live

if __name__ == "__main__":
    with closing(Live(sys.argv[1], timeout_s=600)) as live:
        replies = live.run([document.job() for document in documents()]).replies
    for document, reply in zip(documents(), replies, strict=True):
        document.reply = reply.text
    PATH.write_bytes(b"[\n%s\n]\n" % b",\n".join(map(msgspec.json.encode, documents())))
