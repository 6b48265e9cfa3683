package members

import (
	"context"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

const loginMethod = "/etcdserverpb.Auth/Authenticate"

// logins remembers the latest login, so that its token can be used again. etcd's client logs in for
// every stream, and each login costs the server a bcrypt, so many clients that left one member
// would swamp the next. A stream that we open or move gets the remembered token, if that still
// works.
type logins struct {
	mu                    sync.Mutex
	name, password, token string
	// spared is set when we have ended a stream, so that the one that replaces it may skip its
	// login.
	spared bool
}

func (l *logins) spareNext() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.spared = true
}

// reusable returns a token that will do for req, or "".
func (l *logins) reusable(req *pb.AuthenticateRequest, w wish, tokenWorks bool) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	reuse := w.exact
	if w.placed == nil { // not for a stream of the Watcher
		reuse, l.spared = l.spared && tokenWorks, false
	}
	if reuse && req.GetName() == l.name && req.GetPassword() == l.password {
		return l.token
	}
	return ""
}

func (l *logins) remember(req *pb.AuthenticateRequest, token string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.name, l.password, l.token = req.GetName(), req.GetPassword(), token
}

func (b *balanced) logIn(ctx context.Context, req *pb.AuthenticateRequest, reply *pb.AuthenticateResponse, send func() error) error {
	w, _ := ctx.Value(wishKey{}).(wish)
	m := b.monitor.Load()
	if token := b.logins.reusable(req, w, m != nil && m.route.Load().TokenWorks); token != "" {
		reply.Header, reply.Token = new(pb.ResponseHeader), token
		return nil
	}
	if err := send(); err != nil {
		return err
	}
	b.logins.remember(req, reply.GetToken())
	if m != nil {
		m.loggedIn()
	}
	return nil
}
