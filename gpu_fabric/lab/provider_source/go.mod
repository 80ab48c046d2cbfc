module gpu-fabric.io/lab/provider

go 1.24.7

require (
	github.com/pulumi/pulumi-kubernetes/provider/v4 v4.0.0-20260115033456-f47bc2d6f199
	github.com/pulumi/pulumi-yaml v1.25.0
)

tool github.com/pulumi/pulumi-yaml/cmd/pulumi-language-yaml
