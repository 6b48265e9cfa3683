package sim

import (
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

var rewrite = flag.Bool("rewrite", false, "write what the engine does into the transcripts")

// TestTranscripts plays the stories in testdata. A line that starts with "#" is a comment, and an
// indented one is what happened. Any other line has commands, with ";" between them, after which all
// that can happen does. In what happened, ">" is a request and "<" a response.
func TestTranscripts(t *testing.T) {
	files, err := filepath.Glob("testdata/*.txt")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			want, err := os.ReadFile(file)
			require.NoError(t, err)
			got := play(t, string(want))
			if *rewrite {
				require.NoError(t, os.WriteFile(file, []byte(got), 0o600))
				return
			}
			require.Equal(t, string(want), got, "if the change is right, run the test with -rewrite")
		})
	}
}

func play(t *testing.T, script string) string {
	s := blankSim(t, 1, make(map[string]int), currentEtcd, currentEtcd, currentEtcd)
	s.orderly, s.controlBias, s.log = true, 100, new(log)
	s.config.RefreshPeriod = 0
	var out strings.Builder
	for line := range strings.Lines(script) {
		if strings.HasPrefix(line, " ") {
			continue
		}
		out.WriteString(line)
		if strings.HasPrefix(line, "#") || line == "\n" {
			continue
		}
		for command := range strings.SplitSeq(line, ";") {
			words := strings.Fields(command)
			s.obey(words[0], words[1:])
		}
		s.settle()
		for _, happened := range s.log.lines {
			out.WriteString("    " + happened + "\n")
		}
		s.log.lines = nil
	}
	return out.String()
}

func (s *sim) obey(command string, args []string) {
	switch command {
	case "with":
		s.configure(args[0], args[1:])
	case "watch": // KEY [from REVISION]
		var revision int
		if len(args) > 1 {
			revision = s.number(args[2])
		}
		s.watch(specOf(args[0]), int64(revision))
	case "cancel":
		for _, number := range args {
			s.drop(s.observer(number))
		}
	case "fill":
		s.observer(args[0]).stuck = true
	case "read":
		s.observer(args[0]).stuck = false
		s.resume()
	case "progress":
		s.requestProgress()
	case "write": // KEY [TIMES]
		defer s.applyEverywhere()
		for range s.number(append(args, "1")[1]) {
			s.store.rev++
			s.store.events = append(s.store.events, &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: []byte(args[0]), ModRevision: s.store.rev}})
		}
	case "compact":
		s.store.compacted = s.store.rev
	case "expire":
		s.expireToken()
	case "wait":
		d, err := time.ParseDuration(args[0])
		require.NoError(s.t, err)
		s.pass(d)
	default:
		s.befall(command, args)
	}
}

// befall obeys the commands that are about members and streams.
func (s *sim) befall(command string, args []string) {
	switch command {
	case "cut":
		s.faults[args[0][0]-'A'] = deadLink
	case "heal":
		clear(s.faults)
	case "advise":
		s.adviseAll()
	case "disconnect":
		for _, d := range slices.Clone(s.drivers) {
			d.disconnect()
		}
	case "restored":
		var seen route.Status
		s.drivers[0].stream.Report(&seen)
		for _, o := range s.active() {
			o.rolledBack(1)
		}
		s.drivers[0].stream.RolledBack(seen.History, errRestored)
	default:
		s.t.Fatalf("there is no command %q", command)
	}
}

func (s *sim) configure(option string, args []string) {
	switch option {
	case "standby":
		s.config.Standby = true
	case "refresh":
		s.config.RefreshPeriod = refreshPeriod
	case "prefix":
		s.config.SharedPrefixes = []wire.Spec{specOf(args[0])}
	default:
		s.t.Fatalf("there is no option %q", option)
	}
}

func specOf(keys string) wire.Spec {
	key, end, _ := strings.Cut(keys, "..")
	return wire.Spec{Key: key, End: end}
}

func (s *sim) number(text string) int {
	n, err := strconv.Atoi(text)
	require.NoError(s.t, err)
	return n
}

func (s *sim) observer(number string) *observer {
	i := slices.IndexFunc(s.active(), func(o *observer) bool { return o.number == s.number(number) })
	require.NotEqual(s.t, -1, i, "there is no watch %s", number)
	return s.observers[i]
}
