apiVersion: apps/v1
kind: Deployment
spec:
  template:
    spec:
      containers:
        - name: llm
          image: rocm/vllm
          command: [vllm, serve, org/model]
          args:
            - --tensor-parallel-size
            - "8"
            - --max-num-seqs
            - "64"
            - --enforce-eager
          env:
            - name: VLLM_ROCM_USE_AITER
              value: "0"
            - name: NCCL_MIN_NCHANNELS
              value: "112"
          readinessProbe:
            exec:
              command: [curl, "localhost:8000/health"]
