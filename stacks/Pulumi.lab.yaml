# The nodes of `gpu-fabric lab up`: whole HGX boards for one VM each, and a workstation card.
# The salt belongs to the lab's passphrase, `lab`, and protects nothing.
encryptionsalt: v1:xbeRmd4uRyk=:v1:axyG5G/K9WIHFeai:SDs4RSA7PPRhUB8sJnOe/vj/ee1dDQ==
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: hgx
      nodeSelector:
        example.com/pool: hgx
    - name: workstation
      nodeSelector:
        example.com/pool: workstation
