# A run in a bucket, on pre-emptible GPU workers that come as they are needed. For KubeRay 1.6 or later. It
# needs the image of deploy/Dockerfile in a registry of yours. docs/clusters.md has the commands.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: evo-first
spec:
  # A retry gets a new cluster, so the entrypoint starts or resumes.
  entrypoint: >-
    evoctl run quickstart --out s3://evo-runs/first --or-resume --address auto --workers 1:8
    --set resources.device=cuda --set resources.wait_seconds=1800
  backoffLimit: 10
  preRunningDeadlineSeconds: 1800
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      # The head holds the driver and the selection actor: keep it off pre-emptible nodes.
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: evo-ecology:0.2.0
              envFrom:
                - secretRef: {name: evo-bucket, optional: true}
              env:
                - name: EVO_REDIS_URL
                  valueFrom:
                    secretKeyRef: {name: evo-redis, key: url, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
    workerGroupSpecs:
      # KubeRay submits the job only once every desired worker runs, so none is desired at first.
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: evo-ecology:0.2.0
                envFrom:
                  - secretRef: {name: evo-bucket, optional: true}
                resources:
                  requests: {cpu: "2", memory: 16Gi}
                  limits: {memory: 16Gi, nvidia.com/gpu: 1}
