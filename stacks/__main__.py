from pulumi_gpu_fabric import stack

stack.run()
