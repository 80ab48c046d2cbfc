// Serves Pulumi's Kubernetes provider where its release download cannot be reached.
package main

import "github.com/pulumi/pulumi-kubernetes/provider/v4/pkg/provider"

func main() {
	// The SDKs carry their own types, so an empty schema is enough.
	provider.Serve("kubernetes", "4.25.0", []byte("{}"), nil)
}
