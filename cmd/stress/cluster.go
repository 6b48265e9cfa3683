package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/target"
)

// connectionFlags go with --endpoints, and each has an ETCDCTL_ variable.
var connectionFlags = []string{"cacert", "cert", "key", "user", "password", "dial-timeout", "command-timeout"}

// clusterFlags are etcdctl's flags for reaching a real cluster.
type clusterFlags struct {
	set       *pflag.FlagSet
	endpoints []string
	target    target.Config
}

// register hides the flags for a scenario that takes them only to say why it cannot.
func (c *clusterFlags) register(set *pflag.FlagSet, endpointsUsage string, hidden bool) {
	c.set = set
	t := &c.target
	set.StringArrayVar(&c.endpoints, "endpoints", nil, endpointsUsage)
	set.StringVar(&t.CACert, "cacert", "", "verify the server with this CA `file`")
	set.StringVar(&t.Cert, "cert", "", "client certificate `file`")
	set.StringVar(&t.Key, "key", "", "client key `file`")
	set.StringVar(&t.User, "user", "", "user name, or name:password")
	set.StringVar(&t.Password, "password", "", "password (asked for if not given)")
	set.DurationVar(&t.DialTimeout, "dial-timeout", 2*time.Second, "time to connect and log in")
	set.DurationVar(&t.CommandTimeout, "command-timeout", 5*time.Second, "time for each read or write")
	for _, name := range append([]string{"endpoints"}, connectionFlags...) {
		set.Lookup(name).Hidden = hidden
	}
}

// given never looks at the environment: a variable left in a shell must not aim a
// storm at production.
func (c *clusterFlags) given() bool { return c.set.Changed("endpoints") }

// checkUnused catches a command line that was meant for a real cluster.
func (c *clusterFlags) checkUnused() error {
	for _, name := range connectionFlags {
		if c.set.Changed(name) {
			return fmt.Errorf("--%s needs --endpoints on the command line", name)
		}
	}
	if os.Getenv("ETCDCTL_ENDPOINTS") != "" && !c.set.Lookup("endpoints").Hidden {
		fmt.Fprintln(os.Stderr, "stress: ignoring ETCDCTL_ENDPOINTS and using an embedded server; only --endpoints aims at a cluster")
	}
	return nil
}

func (c *clusterFlags) config(ctx context.Context) (target.Config, error) {
	if err := c.readEnvironment(); err != nil {
		return target.Config{}, err
	}
	t := c.target
	var err error
	if t.Endpoints, err = target.ParseEndpoints(strings.Join(c.endpoints, ",")); err != nil {
		return t, fmt.Errorf("--endpoints: %w", err)
	}
	if t.DialTimeout <= 0 || t.CommandTimeout <= 0 {
		return t, errors.New("--dial-timeout and --command-timeout must be positive")
	}
	if _, err := t.TLS(); err != nil {
		return t, err
	}
	// etcdctl would take all of it for a name when there is also a password, and an
	// error about that name would then show the password in it.
	name, password, joined := strings.Cut(t.User, ":")
	switch {
	case joined && t.Password != "":
		return t, errors.New("give the password in --user or in --password, not in both")
	case joined:
		t.User, t.Password = name, password
	}
	switch {
	case t.User == "" && t.Password != "":
		return t, errors.New("a password needs --user")
	case t.User != "" && t.Password == "":
		t.Password, err = askPassword(ctx, t.User)
	}
	return t, err
}

// readEnvironment fills the flags that the command line left out.
func (c *clusterFlags) readEnvironment() error {
	ownPassword := strings.Contains(c.target.User, ":")
	for _, name := range connectionFlags {
		variable := "ETCDCTL_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		value := os.Getenv(variable)
		if value == "" || c.set.Changed(name) || name == "password" && ownPassword {
			continue
		}
		if err := c.set.Set(name, value); err != nil {
			return fmt.Errorf("%s: %w", variable, err)
		}
	}
	return nil
}

func askPassword(ctx context.Context, user string) (string, error) {
	missing := fmt.Errorf("user %q needs a password: give --password or set ETCDCTL_PASSWORD", user)
	stdin := int(os.Stdin.Fd())
	state, err := term.GetState(stdin)
	if err != nil {
		return "", missing
	}
	fmt.Fprintf(os.Stderr, "Password for %s: ", terminal.Printable(user))
	defer fmt.Fprintln(os.Stderr)
	typed := make(chan []byte, 1)
	go func() {
		password, _ := term.ReadPassword(stdin) // an error leaves it empty
		typed <- password
	}()
	select {
	case password := <-typed:
		if len(password) == 0 {
			return "", missing
		}
		return string(password), nil
	case <-ctx.Done():
		// The read cannot be stopped, and has turned the echo off.
		_ = term.Restore(stdin, state)
		return "", errInterrupted
	}
}
