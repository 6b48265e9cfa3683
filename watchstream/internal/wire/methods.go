package wire

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"
)

// Methods returns the calls that etcd serves, by their full names.
func Methods() map[string]grpc.MethodInfo {
	s := grpc.NewServer()
	defer s.Stop()
	pb.RegisterKVServer(s, nil)
	pb.RegisterWatchServer(s, nil)
	pb.RegisterLeaseServer(s, nil)
	pb.RegisterAuthServer(s, nil)
	pb.RegisterClusterServer(s, nil)
	pb.RegisterMaintenanceServer(s, nil)
	s.RegisterService(&grpc_health_v1.Health_ServiceDesc, nil)
	services := s.GetServiceInfo()
	// These two are defined in the module of etcd's server.
	services["v3lockpb.Lock"] = grpc.ServiceInfo{Methods: []grpc.MethodInfo{{Name: "Lock"}, {Name: "Unlock"}}}
	services["v3electionpb.Election"] = grpc.ServiceInfo{Methods: []grpc.MethodInfo{
		{Name: "Campaign"}, {Name: "Proclaim"}, {Name: "Leader"}, {Name: "Resign"}, {Name: "Observe", IsServerStream: true},
	}}
	methods := make(map[string]grpc.MethodInfo)
	for service, info := range services {
		for _, m := range info.Methods {
			methods["/"+service+"/"+m.Name] = m
		}
	}
	return methods
}
