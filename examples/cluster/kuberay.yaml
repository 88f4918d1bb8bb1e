# A RayJob: KubeRay starts the cluster, trains, and removes the cluster. It needs
#   - an image with this checkout at /opt/hybridrl, installed with `pip install ".[cluster]"`
#   - a ReadWriteMany claim named hybridrl-shared, with the data in gsm8k/
#   - kubectl create secret generic hybridrl --from-env-file=secrets.env
#     with RAY_AUTH_TOKEN (openssl rand -hex 32) in that file, and HF_TOKEN or WANDB_API_KEY if you need them
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hybridrl
spec:
  entrypoint: >-
    python -m hybridrl.trainer.main_ppo --config-path /opt/hybridrl/examples/cluster
    trainer.nnodes=2 trainer.n_gpus_per_node=8 trainer.experiment_name=kuberay
  runtimeEnvYAML: |
    env_vars:
      SHARED: /shared
      HF_HOME: /shared/huggingface
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The driver and its scoring processes run here, and no worker.
        dashboard-host: 0.0.0.0 # For the pod that submits the job. Never expose it beyond the Kubernetes cluster.
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/hybridrl:0.1.0
              env: &authentication
                - name: RAY_AUTH_MODE
                  value: token
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hybridrl, key: RAY_AUTH_TOKEN}
              envFrom: # The driver passes the hub's and the trackers' secrets on to the workers.
                - secretRef: {name: hybridrl}
              resources:
                limits: {cpu: "16", memory: 64Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: hybridrl-shared}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *authentication
                resources:
                  limits: {cpu: "64", memory: 900Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: *image
          env: *authentication
