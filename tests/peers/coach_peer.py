"""Real Coach as a writer or a reader of a bucket.

Usage: coach_peer.py HOST:PORT BUCKET DIR (load | save NUMBER)
"""

import functools
import sys

from rl_coach.checkpoint import CheckpointStateUpdater, SingleCheckpoint
from rl_coach.data_stores import s3_data_store
from rl_coach.data_stores.data_store import DataStoreParameters

endpoint, bucket, directory, action, *rest = sys.argv[1:]

# Coach has no switch for plain HTTP.
s3_data_store.Minio = functools.partial(s3_data_store.Minio, secure=False)
parameters = s3_data_store.S3DataStoreParameters(
    DataStoreParameters("s3", "", {}),
    end_point=endpoint,
    bucket_name=bucket,
    checkpoint_dir=directory,
)
store = s3_data_store.S3DataStore(parameters)

if action == "load":
    store.load_from_store()
else:
    number = int(rest[0])
    name = f"{number}_Step-{number * 100}.ckpt"
    CheckpointStateUpdater(directory).update(SingleCheckpoint(number, name))
    store.save_to_store()
