name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  # The static Linux binary is also the worker that every other build carries.
  linux:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: x86_64 }
          - { runner: ubuntu-24.04-arm, arch: aarch64 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build -f images/worker.Dockerfile --output workers .
      - run: install -D workers/atoll-worker-* build/atoll
      - run: docker build -f images/server.Dockerfile -t atoll-server .
      - run: docker save atoll-server | gzip >atoll-server-${{ matrix.arch }}.tar.gz
      - uses: actions/upload-artifact@v4
        with: { name: "worker-${{ matrix.arch }}", path: workers }
      - uses: actions/upload-artifact@v4
        with: { name: "atoll-${{ matrix.arch }}-unknown-linux-musl", path: build }
      - uses: actions/upload-artifact@v4
        with: { name: "image-${{ matrix.arch }}", path: atoll-server-*.tar.gz }

  desktop:
    strategy:
      matrix:
        include:
          - { runner: macos-latest, target: aarch64-apple-darwin, program: atoll }
          - { runner: macos-latest, target: x86_64-apple-darwin, program: atoll }
          - { runner: windows-latest, target: x86_64-pc-windows-msvc, program: atoll.exe }
          - { runner: windows-11-arm, target: aarch64-pc-windows-msvc, program: atoll.exe }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup target add ${{ matrix.target }}
      - run: cargo build --locked --release --target ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with: { name: "atoll-${{ matrix.target }}", path: "target/${{ matrix.target }}/release/${{ matrix.program }}" }

  publish:
    needs: [linux, desktop]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: { path: parts }
      - name: Pack each binary with both workers
        run: |
          mkdir dist
          cp parts/image-*/*.tar.gz dist
          for build in parts/atoll-*; do
            cp parts/worker-*/atoll-worker-* LICENSE README.md "$build"
            chmod +x "$build"/atoll*
            tar -C parts -czf "dist/${build#parts/}.tar.gz" "${build#parts/}"
          done
          (cd dist && sha256sum -- *.tar.gz >SHA256SUMS)
      - run: gh release create "$GITHUB_REF_NAME" --notes-file CHANGELOG.md dist/*
        env:
          GH_TOKEN: ${{ github.token }}
