# The built-in layouts, in the order in which `auto` tries them. docs/trainers.md explains each key.

- name: huggingface
  checkpoint: checkpoint-{step}
  marker: trainer_state.json
  renamed_from: tmp-checkpoint-{step} # transformers 4.38
  unfinished: "{name}/checkpoint-is-incomplete.txt"
  requires: "**/*{model,adapter,lora}*{.safetensors,.bin,.pt,/*}"
  implies: [scheduler.pt, "{*optimizer*,optimizer*/*,global_step*/*}"]
  written_before: ["model{,-*-of-*}.safetensors", optimizer.pt, scheduler.pt]
  ranks: rng_state_{rank}.pth
  signs: [trainer_state.json, training_args.bin]
  begins: ["**/*model*.{safetensors,bin}", "global_step*/*", "*_fsdp*/*", "optimizer_*/*", "{optimizer,scheduler,scaler}.pt", "rng_state*.pth", "*.model"]
  best_file: trainer_state.json
  best_field: best_model_checkpoint
  absolute_paths: true

- name: accelerate
  checkpoint: ["checkpoint{_,-}{step}", "{step,epoch}{_,-}{step}", "*-{step}-state"] # the last is kohya's
  with: "*-{step}.safetensors"
  requires: random_states_0.pkl
  ranks: random_states_{rank}.pkl
  signs: random_states_{rank}.pkl
  begins: ["{,*/}*{model,lora}*.{safetensors,bin}", "{optimizer,scheduler,sampler,dl_state_dict}*.bin", scaler.pt, "pytorch_model*/*"]
  crowded_by_strays: true

- name: verl
  checkpoint: global_step_{step}
  pointer: latest_checkpointed_iteration.txt
  requires: actor/**/*.{pt,distcp,safetensors}
  ranks:
    - actor/model_world_size_{ranks}_rank_{rank}.pt
    - actor/optim_world_size_{ranks}_rank_{rank}.pt
    - actor/extra_state_world_size_{ranks}_rank_{rank}.pt
    - critic/model_world_size_{ranks}_rank_{rank}.pt
    - critic/optim_world_size_{ranks}_rank_{rank}.pt
    - critic/extra_state_world_size_{ranks}_rank_{rank}.pt
  signs: actor/**
  begins: ["{actor,critic}/**", data.pt]

- name: verl-sft
  checkpoint: global_step_{step}
  pointer: latest_checkpointed_iteration.txt
  requires: "{model_world_size_*.pt,model/**,dist_ckpt/**}"
  ranks:
    - model_world_size_{ranks}_rank_{rank}.pt
    - optim_world_size_{ranks}_rank_{rank}.pt
    - extra_state_world_size_{ranks}_rank_{rank}.pt
  signs: ["model_world_size_*.pt", "{,model/}dist_ckpt/**"]
  begins: ["*_world_size_*.pt", "{model,optimizer,extra,dist_ckpt,huggingface}/**", "data_*.pt"]

- name: megatron
  checkpoint: ["iter_{step}", release]
  pointer: latest_checkpointed_iteration.txt
  pointer_copy: [latest_train_state.pt, train_state.pt] # Megatron Bridge, and Megatron-LM from 0.21
  requires: "{mp_rank_*/*.pt,metadata.json,.metadata}"
  signs: ["mp_rank_*/*", common.pt, train_state.pt]
  begins: ["mp_rank_*/*", "*.distcp", "{tokenizer,hf}/**"]

- name: nemo-rl
  checkpoint: step_{step}
  renamed_from: "{tmp,old}_step_{step}"
  requires: [training_info.json, "*/weights/**"]
  signs: "{policy,value}/weights/**"
  begins: ["{policy,value}/**", train_dataloader.pt]

- name: nemo-automodel
  checkpoint: epoch_*_step_{step}
  renamed_from: epoch_*_step_{step}.reserving-*
  unfinished: "{name}/.incomplete"
  marker: config.yaml
  requires: model/**
  signs: step_scheduler.pt
  begins: ["*.pt", "{model,optim,dataloader,rng}/**"]

- name: nemo
  checkpoint: ["*step={step}{,-*}{,.ckpt}", "*epoch={step}{,-*}{,.ckpt}"]
  with: ["*step={step}{,-*}-EMA.ckpt", "*epoch={step}{,-*}-EMA.ckpt"]
  unfinished: "{stem}-unfinished"
  latest: "*-last{,.ckpt}"
  signs: "*-last.ckpt"
  begins: ["*--*.ckpt", "weights/*", common.pt]
  best_lowest: val_loss=

- name: prime-rl
  checkpoint: step_{step}
  marker: [trainer/.metadata, orchestrator/progress.pt]
  ranks: trainer/dataloader/rank_{rank}.pt
  signs: orchestrator/*
  begins: trainer/**

- name: prime-rl-broadcast
  checkpoint: step_{step}
  marker: STABLE
  requires: "*.{safetensors,bin}"
  signs: STABLE
  begins: "*.safetensors"
  yields_to: prime-rl

- name: deepspeed
  checkpoint: ["global_step{step}", "*{step}", "*"]
  pointer: latest
  step_file: "*mp_rank_00_model_states.pt"
  step_field: global_steps
  requires: "*_model_states.pt"
  ranks: "*zero_pp_rank_{rank}_mp_rank_*_optim_states.pt"
  signs: ["*_model_states.pt", "*zero_pp_rank_*_optim_states.pt"]

- name: dcp
  checkpoint: ["*{step,iter}{,_,-,=}{step}*", "{,*_,*-,*=,*.,*checkpoint,*ckpt,*epoch}{step}"]
  renamed_from: ["*{step}{.,-,_}{tmp,temp,partial}*", "{,.}{tmp,temp}*{step}"]
  marker: "{**/.metadata,**/__*.metadata,model.safetensors.index.json}" # the last ends torchtitan's last export
  ranks: __{rank}.metadata # with use_collectives=False
  requires: "**/*.{distcp,safetensors}"
  written_before: "**/*.distcp"
  signs: ["{,*/}*.distcp", "{,*/}.metadata", __*.metadata]

- name: orbax
  checkpoint: ["{step}", "*_{step}"]
  renamed_from: "*{step}.orbax-checkpoint-tmp*"
  marker: "{_CHECKPOINT_METADATA,commit_success.txt}"
  done_field: commit_timestamp_nsecs
  implies: ["*/commit_success.txt", commit_success.txt]
  requires: "*/**"
  signs: [_CHECKPOINT_METADATA, "*.orbax-checkpoint-tmp*"]

- name: lightning
  checkpoint: ["*step={step}{,-v?}.ckpt", "*.ckpt"]
  step_field: global_step
  latest: last*.ckpt
  signs: epoch=*-step=*.ckpt
  best_field: best_model_path
  absolute_paths: true

- name: sb3
  checkpoint: "*_{step}_steps.zip"
  with: "*_{step}_steps.pkl"
  signs: "*_steps.zip"

- name: keras
  marker: training_metadata.json
  written_before: latest.weights.h5
  signs: ["*.keras", "*.weights.h5"]

- name: torch
  marker: .metadata
  written_before: "*.distcp"
  signs: ["*.{pt,pth,ckpt,pth.tar}", "*.distcp"]
