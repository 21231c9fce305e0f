# The requests that make each engine load a folder. `{engine}` stands for its address.
# They are as in vLLM 0.36.0 (entrypoints/rl/online and entrypoints/serve/dev/rpc) and SGLang 1.0.1 (srt/entrypoints/http_server.py).
vllm:
  address: http://localhost:8000
  if_missing: start vLLM with VLLM_SERVER_DEV_MODE=1
  requests:
    - url: "{engine}/pause?mode=keep"
    - url: "{engine}/collective_rpc"
      body: { method: reload_weights, kwargs: { weights_path: "{path}" } }
    - url: "{engine}/update_weight_version"
      body: { new_version: "{name}" }
      expect: { success: true }
    - url: "{engine}/resume"
      always: true
sglang:
  address: http://localhost:30000
  if_missing: give the address of SGLang's own server
  requests:
    - url: "{engine}/update_weights_from_disk"
      body: { model_path: "{path}", weight_version: "{name}" }
      expect: { success: true }
