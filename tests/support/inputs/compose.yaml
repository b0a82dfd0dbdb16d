services:
  llm:
    image: vllm/vllm-openai-rocm
    devices: [/dev/kfd, /dev/dri]
    environment:
      VLLM_ROCM_USE_AITER: "0"
      NCCL_MIN_NCHANNELS: 112
    command: >
      ${MODEL:-org/model}
      --tensor-parallel-size 8
      --max-num-seqs 64
      --enforce-eager
  proxy:
    image: nginx
    command: ["nginx", "-g", "daemon off;"]
