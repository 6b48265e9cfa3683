package embedtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/auth"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
)

// The administrator of a cluster started [WithAuth].
const (
	RootUser     = "root"
	RootPassword = "root-password"
)

// AddUser adds a user, with a role of the same name, who may read and write
// only the keys that start with prefix. The cluster must have authentication on.
func (c *Cluster) AddUser(ctx context.Context, name, password, prefix string) error {
	action := fmt.Sprintf("add user %q", name)
	switch {
	case !c.opts.auth:
		return failed(action, errors.New("authentication is off; start the cluster WithAuth"))
	case name == "" || password == "":
		return failed(action, errors.New("a user needs a name and a password"))
	}
	keys := clientv3.OpGet(prefix, clientv3.WithPrefix())
	perm := &authpb.Permission{PermType: clientv3.PermReadWrite, Key: keys.KeyBytes(), RangeEnd: keys.RangeBytes()}

	var known bool
	err := c.onLeader(ctx, func(ctx context.Context, s *etcdserver.EtcdServer) error {
		_, err := s.UserGet(ctx, &pb.AuthUserGetRequest{Name: name})
		known = err == nil
		return ignore(err, auth.ErrUserNotFound)
	})
	if err != nil {
		return failed(action, err)
	}
	if known {
		return failed(action, auth.ErrUserAlreadyExist)
	}
	return failed(action, c.addUser(ctx, name, password, perm))
}

// addUser makes each change a request of its own, because each outdates the
// token that the next would use.
func (c *Cluster) addUser(ctx context.Context, name, password string, perm *authpb.Permission) error {
	err := c.onLeader(ctx, func(ctx context.Context, s *etcdserver.EtcdServer) error {
		_, err := s.UserAdd(ctx, &pb.AuthUserAddRequest{Name: name, Password: password})
		return ignore(err, auth.ErrUserAlreadyExist)
	})
	if err != nil {
		return err
	}
	err = c.onLeader(ctx, func(ctx context.Context, s *etcdserver.EtcdServer) error {
		_, err := s.RoleAdd(ctx, &pb.AuthRoleAddRequest{Name: name})
		return ignore(err, auth.ErrRoleAlreadyExist)
	})
	if err == nil && perm != nil {
		err = c.onLeader(ctx, func(ctx context.Context, s *etcdserver.EtcdServer) error {
			_, err := s.RoleGrantPermission(ctx, &pb.AuthRoleGrantPermissionRequest{Name: name, Perm: perm})
			return err
		})
	}
	if err != nil {
		return err
	}
	return c.commit(ctx, func(ctx context.Context, s *etcdserver.EtcdServer) error {
		_, err := s.UserGrantRole(ctx, &pb.AuthUserGrantRoleRequest{User: name, Role: name})
		return err
	})
}

func (c *Cluster) enableAuth(ctx context.Context) error {
	if err := c.addUser(ctx, RootUser, RootPassword, nil); err != nil {
		return err
	}
	return c.commit(ctx, func(ctx context.Context, s *etcdserver.EtcdServer) error {
		_, err := s.AuthEnable(ctx, &pb.AuthEnableRequest{})
		return err
	})
}

func (c *Cluster) configureTokens(cfg *embed.Config) {
	switch {
	case c.opts.jwt:
		cfg.AuthToken = fmt.Sprintf("jwt,sign-method=HS256,priv-key=%s,ttl=%v", c.jwtKeyPath(), c.opts.tokenTTL)
	case c.opts.tokenTTL > 0:
		cfg.AuthTokenTTL = uint(c.opts.tokenTTL / time.Second)
	}
}

func (c *Cluster) jwtKeyPath() string { return filepath.Join(c.dir, "jwt.key") }

func (c *Cluster) writeJWTKey() error {
	return os.WriteFile(c.jwtKeyPath(), []byte(rand.Text()+rand.Text()), 0o600)
}
