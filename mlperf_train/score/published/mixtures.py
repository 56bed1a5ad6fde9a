"""The results that MLCommons has published although their runs differ in settings."""

# Each is identified by the sum of its run_start times, in milliseconds.
PUBLISHED_MIXTURES = {
    8309271948980,  # hpc_v2.0/HelmholtzAI/juwelsbooster_gpu_n2048_pytorch1.13/strong/deepcam
    7965397456100,  # v0.7/SIAT/modelarts_512_tensorflow_open/resnet
    8172935386356,  # v1.1/Dell/XE8545x4A100-SXM-40GB/resnet
    8328696699632,  # v2.1/Azure/NC96ads_A100_v4_pytorch_2209/maskrcnn
    16656426957769,  # v2.1/Intel/8-nodes-SPR-pytorch/bert
    8417885632877,  # v3.0/NVIDIA/dgxh100_n64_ngc23.04_mxnet/resnet
    17151246148523,  # v4.0/JuniperNetworks/h100_n4_ngc24.1_pytorch_deepspeed/llama2_70b_lora
    17285922407430,  # v4.1/Google/cloud-tpu-v5p-128-maxdiffusion/stable_diffusion
    17268771997613,  # v4.1/Google/cloud-tpu-v5p-2048-maxdiffusion/stable_diffusion
    5279560333646,  # v5.1/University-of-Florida/hpg.dgxb200x8.n32/llama31_405b
    17598191473655,  # v5.1/University-of-Florida/hpg.dgxb200x8.n8/rgat
}
