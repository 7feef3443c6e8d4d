"""Fix: make the connector save a prompt after every prefill chunk, even one with no new block."""

from ehs_repro.worker.planting import connector, rewrite

rewrite(
    connector(),
    "build_connector_meta",
    {
        "new_block_ids is None:": "new_block_ids is None and cached_reqs.num_output_tokens[i]:",
        "= new_block_ids[0]": "= new_block_ids[0] if new_block_ids else []",
    },
)
