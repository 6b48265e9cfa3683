package bubble

import "reflect"

// field returns the zero Value unless v leads to a struct with that field.
func field(v reflect.Value, name string) reflect.Value {
	if v = indirect(v); v.Kind() != reflect.Struct {
		return reflect.Value{}
	}
	return v.FieldByName(name)
}

func indirect(v reflect.Value) reflect.Value {
	for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	return v
}

// pointerTo returns the address of v, even if that is private, or nil unless v is a T.
func pointerTo[T any](v reflect.Value) *T {
	if !v.IsValid() || !v.CanAddr() || v.Type() != reflect.TypeFor[T]() {
		return nil
	}
	return (*T)(v.Addr().UnsafePointer())
}
