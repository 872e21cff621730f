# A run on pre-emptible GPU workers, for KubeRay 1.6 or later. It needs the image of deploy/Dockerfile in a
# registry of yours, and a ReadWriteMany volume claim `evo-runs`. docs/clusters.md has the commands.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: evo-first
spec:
  # A retry gets a new cluster, so the entrypoint starts or resumes.
  entrypoint: evoctl run quickstart --out /runs/first --or-resume --address auto --set resources.device=cuda
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      # The head holds the driver and the selection actor: keep it off pre-emptible nodes.
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
      template:
        spec:
          securityContext:
            fsGroup: 1000
          containers:
            - name: head
              image: evo-ecology:0.1.0
              env:
                - name: EVO_REDIS_URL
                  valueFrom:
                    secretKeyRef: {name: evo-redis, key: url, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: evo-runs}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext:
              fsGroup: 1000
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: evo-ecology:0.1.0
                resources:
                  requests: {cpu: "2", memory: 16Gi}
                  limits: {memory: 16Gi, nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: runs, mountPath: /runs}
            volumes:
              - name: runs
                persistentVolumeClaim: {claimName: evo-runs}
