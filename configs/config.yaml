# The settings and their defaults are in schema.py.
defaults:
  - schema
  - _self_
  - speculation: auto
  - setup: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  # Every rank runs Hydra, so it must write nothing.
  run:
    dir: .
  sweep:
    subdir: .
  output_subdir: null
  help:
    app_name: spd
    template: |
      spd runs a language model over several GPUs or processes, and keeps all of them busy.

      Examples
        spd prompt='Why is the sky blue?'
        spd pipeline.stages=2 input=prompts.jsonl output=answers.jsonl sampling.max_tokens=500
        torchrun --nproc-per-node 4 launch.py model=Qwen/Qwen3-8B input=prompts.jsonl output=answers.jsonl
        spd task=doctor model=Qwen/Qwen3-32B doctor.memory_gb=24

      A job file has one request per line, such as {"id": "a", "prompt": "Hi", "temperature": 0.7}.
      If a job stops, the same command finishes it.

      Common settings, written key=value
        task=generate           or serve (HTTP), doctor (will it fit?), train (a method's weights), bench
        model=                  a Hugging Face id or a folder; it may be quantised
        quantization=, adapter= pack it as int8, int4 or fp8 while it loads; merge a LoRA
        prompt=, prompt_file=   one prompt; the answer streams to stdout
        input=, output=         a job file, folder or glob, and its results as .jsonl or .parquet
        prompt_template=        Jinja over a row's columns. limit= tries the first rows
        report=                 a JSON summary
        pipeline.stages=        how many ranks share the model (torchrun's own count, or 1)
        speculation=auto        how tokens are guessed ahead; only cospec changes the text
        sampling.temperature=   0 is greedy. Also max_tokens, top_p, seed, stop and more
        sampling.guided_json=   a JSON schema that answers must follow. Also guided_regex, guided_choice
        all_turns=, shard=      answer each of a line's turns; take every n-th line, as k/n
        max_batch=              requests at once; 1 gives the lowest latency

      Choices
      $APP_CONFIG_GROUPS
      All settings (null: chosen for you; docs/settings.md explains each)
      $CONFIG
      --multirun tries several values in turn, and --cfg job shows the settings without running.
