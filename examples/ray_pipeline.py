"""Answer a data set on Ray: python examples/ray_pipeline.py MODEL IN.parquet OUT_FOLDER"""

import sys

from samewise.args import ServerArgs
from samewise.batch.stage import answer_dataset, connect

model, source, target = sys.argv[1:]

with connect() as ray:  # a cluster on this machine; connect("auto") joins one that is running
    requests = ray.data.read_parquet(source)  # with the columns custom_id, url and body
    results = answer_dataset(requests, ServerArgs(model_path=model), workers=2)
    results.write_parquet(target)
