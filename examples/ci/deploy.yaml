# A GitHub Actions workflow: copy it to .github/workflows/ of a Pulumi project whose requirements.txt names gpu-fabric.
# It posts each pull request's preview, with what that would do to live nodes, and deploys main.
#
# Repository variables:
#   AWS_REGION, STATE_BUCKET, EKS_CLUSTER
#   DEPLOY_ROLE    only main may assume it: read and write the bucket, kms:Decrypt, eks:DescribeCluster, cluster admin
#   PREVIEW_ROLE   for pull requests: the same, but it only reads the bucket
#   STACK          the stack's name, if it is not `ci`
name: gpu-fabric

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read
  id-token: write # to assume the AWS role with no stored key
  pull-requests: write # to post the plan

# An update that is cancelled leaves the stack locked, so runs queue instead.
concurrency:
  group: gpu-fabric-${{ github.ref }}
  cancel-in-progress: false

env:
  PULUMI_BACKEND_URL: s3://${{ vars.STATE_BUCKET }}?region=${{ vars.AWS_REGION }}&awssdk=v2
  PULUMI_SKIP_UPDATE_CHECK: "true"
  EKS_CLUSTER: ${{ vars.EKS_CLUSTER }}
  STACK: ${{ vars.STACK || 'ci' }}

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
      - name: Install
        run: |
          pip install -r requirements.txt
          pulumi install # for a project with a virtualenv of its own
      - run: aws eks update-kubeconfig --name "$EKS_CLUSTER"
      - name: Preview
        if: github.event_name == 'pull_request'
        shell: bash # with pipefail
        run: pulumi preview --stack "$STACK" --non-interactive --color never 2>&1 | tee "$RUNNER_TEMP/preview.txt"
      - name: Post the plan
        if: github.event_name == 'pull_request' && !cancelled()
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.number }}
        # The plan is at the end, and a comment holds 65,536 characters. Indented, none of it is read as Markdown.
        run: tail -c 40000 "$RUNNER_TEMP/preview.txt" | sed 's/^/    /' | gh pr comment "$PULL_REQUEST" --body-file -
      - name: Deploy
        if: github.event_name == 'push'
        run: pulumi up --stack "$STACK" --yes --non-interactive
