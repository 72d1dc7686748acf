# This workflow has been linted with actionlint, but has never run.
#
# A tag such as v0.2.0 makes a draft release of all that scripts/release builds. One attestation,
# signed through Sigstore with this workflow's identity and no stored key, covers every file,
# including SHA256SUMS and the image's archive. Nothing is pushed to a registry.
#
# The tests here leave out the Beauty data, the cluster and the GPU. Run those on the tag before you
# publish the draft. Actions are named by their tags, so pin them to commits before the first release.
name: Release

on:
  push:
    tags: ['v[0-9]+.[0-9]+.[0-9]+']

permissions: {}

jobs:
  tests:
    permissions:
      contents: read
    uses: ./.github/workflows/tests.yml

  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    container:
      image: rust:1.95-bookworm
      # As in tests.yml.
      options: --init --privileged --volume /var/lib/containers
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: scripts/release-notes "$GITHUB_REF_NAME" >notes.txt
      - run: .ci/lint advisories
      - run: .ci/release --pull
      - uses: actions/upload-artifact@v7
        with:
          name: release
          path: |
            dist
            notes.txt
          if-no-files-found: error
          retention-days: 7

  # Only this job can sign or write, so it runs no code of the checkout or of its dependencies.
  sign:
    needs: [tests, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      attestations: write # to store the attestation
      contents: write # to make the draft
      id-token: write # to get a signing certificate
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: release
      - run: sha256sum --check --strict SHA256SUMS
        working-directory: dist
      - id: attest
        uses: actions/attest@v4
        with:
          subject-path: dist/*
      - name: Make the draft
        env:
          BUNDLE: ${{ steps.attest.outputs.bundle-path }}
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
        run: |
          cp "$BUNDLE" dist/attestation.sigstore.json
          gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --title "$GITHUB_REF_NAME" --notes-file notes.txt
