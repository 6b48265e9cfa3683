version: "2"

run:
  build-tags: [interop]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  settings:
    depguard:
      rules:
        everywhere:
          deny:
            - pkg: unsafe
              desc: unsafe is allowed only in embedtest/internal/bubble
    nolintlint:
      require-explanation: true
      require-specific: true

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/watchstream/etcdwatch]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
