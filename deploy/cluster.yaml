# For Ray's cluster launcher on AWS: a head, and spot GPU workers that come as they are needed. It needs the
# image of deploy/Dockerfile in a registry of yours, and an instance profile that may use your bucket.
# docs/clusters.md has the commands.
cluster_name: evo
max_workers: 8
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: evo-ecology:0.2.0
  container_name: evo
  run_options:
    - --ulimit nofile=65536:65536
    # Each machine gets the token from the file below.
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/tmp/evo-token
    - --env AWS_REGION=us-west-2
  # The image is not one of NVIDIA's, so it does not ask for the GPUs itself.
  worker_run_options:
    - --gpus all
    - --env NVIDIA_VISIBLE_DEVICES=all
    - --env NVIDIA_DRIVER_CAPABILITIES=compute,utility

file_mounts:
  /tmp/evo-token: ~/.ray/auth_token
cluster_synced_files: []

head_node_type: head
available_node_types:
  # The head holds the driver and the selection actor, so it is no spot instance, and takes no births.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # The launcher's default is Ubuntu 18.04, whose NVIDIA driver is too old for torch's CUDA.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: evo-bucket}
      BlockDeviceMappings: *disk

# The image has all that is needed.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# A second `ray up` runs these again, on machines where Ray is running.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --num-cpus=0 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
