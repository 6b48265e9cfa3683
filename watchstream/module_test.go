package watchstream_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// goTool runs the go command at the root of the module.
func goTool(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir = ".."
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	return string(out)
}

func TestThePackageLinksNoModuleThatEtcdsClientDoesNot(t *testing.T) {
	modules := func(pkg string) []string {
		return strings.Fields(goTool(t, "list", "-deps", "-f", "{{with .Module}}{{if not .Main}}{{.Path}}{{end}}{{end}}", pkg))
	}
	ours := modules("./watchstream")
	require.Subset(t, modules("go.etcd.io/etcd/client/v3"), ours)
	require.NotContains(t, ours, "go.etcd.io/etcd/server/v3")
}

var goBlock = regexp.MustCompile("(?ms)^```go\n(.*?)^```")

func TestTheCodeInTheDocsCompiles(t *testing.T) {
	pages, err := filepath.Glob("../docs/*.md")
	require.NoError(t, err)
	// The blocks become packages of this module through an overlay, so nothing is written to it.
	root, err := filepath.Abs("..")
	require.NoError(t, err)
	dir := t.TempDir()
	var overlay, packages []string
	for _, page := range append(pages, "../README.md") {
		text, err := os.ReadFile(page)
		require.NoError(t, err)
		for i, block := range goBlock.FindAllSubmatch(text, -1) {
			name := fmt.Sprintf("%s-block%d", filepath.Base(page), i+1)
			file := filepath.Join(dir, name+".go")
			require.NoError(t, os.WriteFile(file, block[1], 0o600))
			overlay = append(overlay, fmt.Sprintf("%q: %q", filepath.Join(root, "docs", name, "block.go"), file))
			packages = append(packages, "./docs/"+name)
		}
	}
	require.Greater(t, len(packages), 1)
	overlayFile := filepath.Join(dir, "overlay.json")
	require.NoError(t, os.WriteFile(overlayFile, []byte(`{"Replace": {`+strings.Join(overlay, ",")+"}}"), 0o600))
	// This compiles them, where go build would also take seconds to link the programs.
	goTool(t, append([]string{"list", "-export", "-overlay", overlayFile}, packages...)...)
}
