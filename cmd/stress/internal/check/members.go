package check

import (
	"context"
	"fmt"
	"net/url"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// listMembers returns the members' client URLs. If no endpoint lists them, it falls back on
// the last list, or else on the endpoints themselves, whose rows then say what is wrong.
func (c *Checker) listMembers(ctx context.Context, found *result.Check) []string {
	seeds := c.newEndpoints(c.Target.Endpoints)
	defer closeAll(seeds)
	each(ctx, c.Target.DialTimeout, seeds, func(ctx context.Context, e *endpoint) { e.askForMembers(ctx) })
	for _, e := range excludeStrangers(seeds) {
		if urls := e.clientURLs(found); len(urls) > 0 {
			c.members = urls
			return urls
		}
	}
	if c.members != nil {
		found.Notes = append(found.Notes, "No endpoint gave a member list, so the last one was used.")
		return c.members
	}
	found.Failures = append(found.Failures, "No endpoint gave a member list that could be used, so only those of --endpoints were checked.")
	return c.Target.Endpoints
}

// askForMembers needs no quorum unless it has to log in, so it works in most outages.
func (e *endpoint) askForMembers(ctx context.Context) {
	var err error
	if e.client, err = e.target.Connect(ctx, e.dialOptions...); err != nil {
		return
	}
	ask := func() (*pb.MemberListResponse, error) {
		return pb.NewClusterClient(e.conn()).MemberList(e.signed(ctx), &pb.MemberListRequest{})
	}
	list, err := ask()
	if err != nil && e.target.User != "" && e.logIn(ctx) == nil {
		list, _ = retrySigned(ctx, e, ask)
	}
	e.identify(list.GetHeader())
	e.members = list.GetMembers()
}

// clientURLs leaves out, with a note, those that cannot or must not be dialled.
func (e *endpoint) clientURLs(found *result.Check) (urls []string) {
	tlsConfig, _ := e.target.TLS() // without it there is no list
	for _, m := range e.members {
		if len(m.ClientURLs) == 0 {
			found.Notes = append(found.Notes, fmt.Sprintf("Member %x has not started, and went unchecked.", m.ID))
		}
		for _, raw := range m.ClientURLs {
			switch u, err := url.Parse(raw); {
			case err != nil || u.Port() == "" || u.Scheme != "http" && u.Scheme != "https":
				found.Notes = append(found.Notes, fmt.Sprintf("A URL of member %x went unchecked: it is not http://host:port or https://host:port.", m.ID))
			case u.Scheme == "http" && tlsConfig != nil && e.target.User != "":
				found.Notes = append(found.Notes, fmt.Sprintf("http://%s went unchecked, so as not to send the password without TLS.", u.Host))
			default:
				urls = append(urls, u.Scheme+"://"+u.Host)
			}
		}
	}
	slices.Sort(urls)
	return urls
}
