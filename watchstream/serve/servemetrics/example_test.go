package servemetrics_test

import (
	"log"
	"net"

	"github.com/prometheus/client_golang/prometheus"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
	"github.com/watchstream/etcdwatch/watchstream/serve/servemetrics"
)

func ExampleCollector() {
	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: []string{"localhost:2379"}})
	if err != nil {
		log.Fatal(err)
	}
	collector := servemetrics.NewCollector()
	prometheus.MustRegister(collector)
	proxy, err := serve.NewProxy(cli, serve.ProxyConfig{ServerOptions: []grpc.ServerOption{collector.ServerOption()}})
	if err != nil {
		log.Fatal(err)
	}
	l, err := net.Listen("tcp", "localhost:23790")
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(proxy.Serve(collector.Listener(l)))
}
