# A GitHub Actions workflow for the `ci` stack: copy it to .github/workflows/.
# It previews pull requests and deploys main. docs/aws.md lists the repository variables and the one-time set-up.
name: gpu-fabric

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read
  id-token: write # to assume the AWS role with no stored key

# An update that is cancelled leaves the stack locked, so runs queue instead.
concurrency:
  group: gpu-fabric-${{ github.ref }}
  cancel-in-progress: false

env:
  PULUMI_BACKEND_URL: s3://${{ vars.STATE_BUCKET }}?region=${{ vars.AWS_REGION }}&awssdk=v2
  PULUMI_SKIP_UPDATE_CHECK: "true"
  EKS_CLUSTER: ${{ vars.EKS_CLUSTER }}

jobs:
  pulumi:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: pulumi/actions@v6 # with no command, it installs the CLI
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          aws-region: ${{ vars.AWS_REGION }}
          role-to-assume: ${{ github.event_name == 'push' && vars.DEPLOY_ROLE || vars.PREVIEW_ROLE }}
      - run: pip install .
      - run: aws eks update-kubeconfig --name "$EKS_CLUSTER"
      - name: Preview
        if: github.event_name == 'pull_request'
        run: pulumi preview --stack ci --diff --non-interactive
      - name: Deploy
        if: github.event_name == 'push'
        run: pulumi up --stack ci --yes --non-interactive
