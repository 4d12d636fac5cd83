from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_FLOAT32: _ClassVar[DataType]
    DATA_TYPE_FLOAT16: _ClassVar[DataType]
    DATA_TYPE_BFLOAT16: _ClassVar[DataType]
    DATA_TYPE_INT64: _ClassVar[DataType]

class Precision(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRECISION_UNSPECIFIED: _ClassVar[Precision]
    PRECISION_HIGH: _ClassVar[Precision]
    PRECISION_FAST: _ClassVar[Precision]

class Method(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METHOD_UNSPECIFIED: _ClassVar[Method]
    METHOD_MAT_VEC: _ClassVar[Method]
    METHOD_DENSE_LAYER: _ClassVar[Method]
    METHOD_TOP_K: _ClassVar[Method]
    METHOD_PRODUCT: _ClassVar[Method]
    METHOD_TRANSPOSED_PRODUCT: _ClassVar[Method]
    METHOD_SEARCH: _ClassVar[Method]
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_BFLOAT16: DataType
DATA_TYPE_INT64: DataType
PRECISION_UNSPECIFIED: Precision
PRECISION_HIGH: Precision
PRECISION_FAST: Precision
METHOD_UNSPECIFIED: Method
METHOD_MAT_VEC: Method
METHOD_DENSE_LAYER: Method
METHOD_TOP_K: Method
METHOD_PRODUCT: Method
METHOD_TRANSPOSED_PRODUCT: Method
METHOD_SEARCH: Method

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "values", "int_values")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    INT_VALUES_FIELD_NUMBER: _ClassVar[int]
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    values: _containers.RepeatedScalarFieldContainer[float]
    int_values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., values: _Optional[_Iterable[float]] = ..., int_values: _Optional[_Iterable[int]] = ...) -> None: ...

class MatVecRequest(_message.Message):
    __slots__ = ("layer", "input", "versions", "output_dtype")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    layer: str
    input: Tensor
    versions: _containers.RepeatedScalarFieldContainer[str]
    output_dtype: DataType
    def __init__(self, layer: _Optional[str] = ..., input: _Optional[_Union[Tensor, _Mapping]] = ..., versions: _Optional[_Iterable[str]] = ..., output_dtype: _Optional[_Union[DataType, str]] = ...) -> None: ...

class MatVecResponse(_message.Message):
    __slots__ = ("output", "versions", "queue_seconds", "compute_seconds")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    versions: _containers.RepeatedScalarFieldContainer[str]
    queue_seconds: float
    compute_seconds: float
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ..., versions: _Optional[_Iterable[str]] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class ProductRequest(_message.Message):
    __slots__ = ("layer", "input", "versions", "output_dtype", "transpose")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    TRANSPOSE_FIELD_NUMBER: _ClassVar[int]
    layer: str
    input: Tensor
    versions: _containers.RepeatedScalarFieldContainer[str]
    output_dtype: DataType
    transpose: bool
    def __init__(self, layer: _Optional[str] = ..., input: _Optional[_Union[Tensor, _Mapping]] = ..., versions: _Optional[_Iterable[str]] = ..., output_dtype: _Optional[_Union[DataType, str]] = ..., transpose: _Optional[bool] = ...) -> None: ...

class ProductResponse(_message.Message):
    __slots__ = ("output", "versions", "queue_seconds", "compute_seconds")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    versions: _containers.RepeatedScalarFieldContainer[str]
    queue_seconds: float
    compute_seconds: float
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ..., versions: _Optional[_Iterable[str]] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class DenseLayerRequest(_message.Message):
    __slots__ = ("layer", "input", "then", "versions", "output_dtype")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    THEN_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    layer: str
    input: Tensor
    then: _containers.RepeatedScalarFieldContainer[str]
    versions: _containers.RepeatedScalarFieldContainer[str]
    output_dtype: DataType
    def __init__(self, layer: _Optional[str] = ..., input: _Optional[_Union[Tensor, _Mapping]] = ..., then: _Optional[_Iterable[str]] = ..., versions: _Optional[_Iterable[str]] = ..., output_dtype: _Optional[_Union[DataType, str]] = ...) -> None: ...

class DenseLayerResponse(_message.Message):
    __slots__ = ("output", "versions", "queue_seconds", "compute_seconds")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    output: Tensor
    versions: _containers.RepeatedScalarFieldContainer[str]
    queue_seconds: float
    compute_seconds: float
    def __init__(self, output: _Optional[_Union[Tensor, _Mapping]] = ..., versions: _Optional[_Iterable[str]] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class TopKRequest(_message.Message):
    __slots__ = ("layer", "input", "then", "k", "versions")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    THEN_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    layer: str
    input: Tensor
    then: _containers.RepeatedScalarFieldContainer[str]
    k: int
    versions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, layer: _Optional[str] = ..., input: _Optional[_Union[Tensor, _Mapping]] = ..., then: _Optional[_Iterable[str]] = ..., k: _Optional[int] = ..., versions: _Optional[_Iterable[str]] = ...) -> None: ...

class TopKResponse(_message.Message):
    __slots__ = ("values", "indices", "versions", "queue_seconds", "compute_seconds")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    values: Tensor
    indices: Tensor
    versions: _containers.RepeatedScalarFieldContainer[str]
    queue_seconds: float
    compute_seconds: float
    def __init__(self, values: _Optional[_Union[Tensor, _Mapping]] = ..., indices: _Optional[_Union[Tensor, _Mapping]] = ..., versions: _Optional[_Iterable[str]] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("name", "version", "in_features", "out_features", "dtype", "epilogue", "precision", "resident_bytes", "origin", "kind", "expression", "layers", "schema", "shards")
    class LayersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    IN_FEATURES_FIELD_NUMBER: _ClassVar[int]
    OUT_FEATURES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    EPILOGUE_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    in_features: int
    out_features: int
    dtype: DataType
    epilogue: str
    precision: Precision
    resident_bytes: int
    origin: str
    kind: str
    expression: str
    layers: _containers.ScalarMap[str, str]
    schema: Schema
    shards: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., in_features: _Optional[int] = ..., out_features: _Optional[int] = ..., dtype: _Optional[_Union[DataType, str]] = ..., epilogue: _Optional[str] = ..., precision: _Optional[_Union[Precision, str]] = ..., resident_bytes: _Optional[int] = ..., origin: _Optional[str] = ..., kind: _Optional[str] = ..., expression: _Optional[str] = ..., layers: _Optional[_Mapping[str, str]] = ..., schema: _Optional[_Union[Schema, _Mapping]] = ..., shards: _Optional[int] = ...) -> None: ...

class LayerHeader(_message.Message):
    __slots__ = ("name", "weight", "bias", "vectors", "epilogue", "precision", "replace", "shards")
    class VectorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    EPILOGUE_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight: Tensor
    bias: Tensor
    vectors: _containers.MessageMap[str, Tensor]
    epilogue: str
    precision: Precision
    replace: bool
    shards: int
    def __init__(self, name: _Optional[str] = ..., weight: _Optional[_Union[Tensor, _Mapping]] = ..., bias: _Optional[_Union[Tensor, _Mapping]] = ..., vectors: _Optional[_Mapping[str, Tensor]] = ..., epilogue: _Optional[str] = ..., precision: _Optional[_Union[Precision, str]] = ..., replace: _Optional[bool] = ..., shards: _Optional[int] = ...) -> None: ...

class PutLayerRequest(_message.Message):
    __slots__ = ("header", "weight_data")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DATA_FIELD_NUMBER: _ClassVar[int]
    header: LayerHeader
    weight_data: bytes
    def __init__(self, header: _Optional[_Union[LayerHeader, _Mapping]] = ..., weight_data: _Optional[bytes] = ...) -> None: ...

class PutLayerResponse(_message.Message):
    __slots__ = ("layer",)
    LAYER_FIELD_NUMBER: _ClassVar[int]
    layer: Layer
    def __init__(self, layer: _Optional[_Union[Layer, _Mapping]] = ...) -> None: ...

class PutBlockRequest(_message.Message):
    __slots__ = ("name", "expression", "layers", "vectors", "replace")
    class LayersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class VectorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    EXPRESSION_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    expression: str
    layers: _containers.ScalarMap[str, str]
    vectors: _containers.MessageMap[str, Tensor]
    replace: bool
    def __init__(self, name: _Optional[str] = ..., expression: _Optional[str] = ..., layers: _Optional[_Mapping[str, str]] = ..., vectors: _Optional[_Mapping[str, Tensor]] = ..., replace: _Optional[bool] = ...) -> None: ...

class PutBlockResponse(_message.Message):
    __slots__ = ("layer",)
    LAYER_FIELD_NUMBER: _ClassVar[int]
    layer: Layer
    def __init__(self, layer: _Optional[_Union[Layer, _Mapping]] = ...) -> None: ...

class Schema(_message.Message):
    __slots__ = ("width", "metric", "dtype", "ids", "fields")
    class FieldsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    width: int
    metric: str
    dtype: DataType
    ids: str
    fields: _containers.ScalarMap[str, str]
    def __init__(self, width: _Optional[int] = ..., metric: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., ids: _Optional[str] = ..., fields: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Ids(_message.Message):
    __slots__ = ("ints", "strings")
    INTS_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    ints: _containers.RepeatedScalarFieldContainer[int]
    strings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ints: _Optional[_Iterable[int]] = ..., strings: _Optional[_Iterable[str]] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("ints", "floats", "bools", "strings", "lengths", "absent")
    INTS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    BOOLS_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    ints: _containers.RepeatedScalarFieldContainer[int]
    floats: _containers.RepeatedScalarFieldContainer[float]
    bools: _containers.RepeatedScalarFieldContainer[bool]
    strings: _containers.RepeatedScalarFieldContainer[str]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    absent: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ints: _Optional[_Iterable[int]] = ..., floats: _Optional[_Iterable[float]] = ..., bools: _Optional[_Iterable[bool]] = ..., strings: _Optional[_Iterable[str]] = ..., lengths: _Optional[_Iterable[int]] = ..., absent: _Optional[_Iterable[int]] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("ids", "vectors", "fields")
    class FieldsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Column
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Column, _Mapping]] = ...) -> None: ...
    IDS_FIELD_NUMBER: _ClassVar[int]
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    ids: Ids
    vectors: Tensor
    fields: _containers.MessageMap[str, Column]
    def __init__(self, ids: _Optional[_Union[Ids, _Mapping]] = ..., vectors: _Optional[_Union[Tensor, _Mapping]] = ..., fields: _Optional[_Mapping[str, Column]] = ...) -> None: ...

class Condition(_message.Message):
    __slots__ = ("field", "operator", "ints", "floats", "bools", "strings")
    FIELD_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    BOOLS_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    field: str
    operator: str
    ints: _containers.RepeatedScalarFieldContainer[int]
    floats: _containers.RepeatedScalarFieldContainer[float]
    bools: _containers.RepeatedScalarFieldContainer[bool]
    strings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, field: _Optional[str] = ..., operator: _Optional[str] = ..., ints: _Optional[_Iterable[int]] = ..., floats: _Optional[_Iterable[float]] = ..., bools: _Optional[_Iterable[bool]] = ..., strings: _Optional[_Iterable[str]] = ...) -> None: ...

class Filter(_message.Message):
    __slots__ = ("where", "among", "exclude")
    WHERE_FIELD_NUMBER: _ClassVar[int]
    AMONG_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    where: _containers.RepeatedCompositeFieldContainer[Condition]
    among: Ids
    exclude: Ids
    def __init__(self, where: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ..., among: _Optional[_Union[Ids, _Mapping]] = ..., exclude: _Optional[_Union[Ids, _Mapping]] = ...) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ("name", "schema", "replace", "shards")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    schema: Schema
    replace: bool
    shards: int
    def __init__(self, name: _Optional[str] = ..., schema: _Optional[_Union[Schema, _Mapping]] = ..., replace: _Optional[bool] = ..., shards: _Optional[int] = ...) -> None: ...

class CreateTableResponse(_message.Message):
    __slots__ = ("layer",)
    LAYER_FIELD_NUMBER: _ClassVar[int]
    layer: Layer
    def __init__(self, layer: _Optional[_Union[Layer, _Mapping]] = ...) -> None: ...

class UpsertRequest(_message.Message):
    __slots__ = ("table", "rows", "versions")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    table: str
    rows: Rows
    versions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, table: _Optional[str] = ..., rows: _Optional[_Union[Rows, _Mapping]] = ..., versions: _Optional[_Iterable[str]] = ...) -> None: ...

class UpsertResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DeleteRowsRequest(_message.Message):
    __slots__ = ("table", "ids")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: Ids
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Ids, _Mapping]] = ...) -> None: ...

class DeleteRowsResponse(_message.Message):
    __slots__ = ("deleted",)
    DELETED_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    def __init__(self, deleted: _Optional[int] = ...) -> None: ...

class GetRowsRequest(_message.Message):
    __slots__ = ("table", "ids", "versions", "numbers")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    table: str
    ids: Ids
    versions: _containers.RepeatedScalarFieldContainer[str]
    numbers: bool
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Ids, _Mapping]] = ..., versions: _Optional[_Iterable[str]] = ..., numbers: _Optional[bool] = ...) -> None: ...

class GetRowsResponse(_message.Message):
    __slots__ = ("rows", "answered")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_FIELD_NUMBER: _ClassVar[int]
    rows: Rows
    answered: int
    def __init__(self, rows: _Optional[_Union[Rows, _Mapping]] = ..., answered: _Optional[int] = ...) -> None: ...

class CountRequest(_message.Message):
    __slots__ = ("table", "filter")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    table: str
    filter: Filter
    def __init__(self, table: _Optional[str] = ..., filter: _Optional[_Union[Filter, _Mapping]] = ...) -> None: ...

class CountResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class ListIdsRequest(_message.Message):
    __slots__ = ("table", "filter")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    table: str
    filter: Filter
    def __init__(self, table: _Optional[str] = ..., filter: _Optional[_Union[Filter, _Mapping]] = ...) -> None: ...

class ListIdsResponse(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: Ids
    def __init__(self, ids: _Optional[_Union[Ids, _Mapping]] = ...) -> None: ...

class SearchRequest(_message.Message):
    __slots__ = ("table", "queries", "k", "filters", "versions")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    FILTERS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    table: str
    queries: Tensor
    k: int
    filters: _containers.RepeatedCompositeFieldContainer[Filter]
    versions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, table: _Optional[str] = ..., queries: _Optional[_Union[Tensor, _Mapping]] = ..., k: _Optional[int] = ..., filters: _Optional[_Iterable[_Union[Filter, _Mapping]]] = ..., versions: _Optional[_Iterable[str]] = ...) -> None: ...

class SearchResponse(_message.Message):
    __slots__ = ("scores", "ids", "versions", "queue_seconds", "compute_seconds")
    SCORES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    scores: Tensor
    ids: Ids
    versions: _containers.RepeatedScalarFieldContainer[str]
    queue_seconds: float
    compute_seconds: float
    def __init__(self, scores: _Optional[_Union[Tensor, _Mapping]] = ..., ids: _Optional[_Union[Ids, _Mapping]] = ..., versions: _Optional[_Iterable[str]] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class ListLayersRequest(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class ListLayersResponse(_message.Message):
    __slots__ = ("layers",)
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    def __init__(self, layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ...) -> None: ...

class DeleteLayerRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteLayerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ServerInfoRequest(_message.Message):
    __slots__ = ("want_ticket",)
    WANT_TICKET_FIELD_NUMBER: _ClassVar[int]
    want_ticket: bool
    def __init__(self, want_ticket: _Optional[bool] = ...) -> None: ...

class ServerInfoResponse(_message.Message):
    __slots__ = ("version", "server_id", "device", "device_name", "kernel_path", "limits", "socket_path", "ticket", "writable")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SERVER_ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    KERNEL_PATH_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    SOCKET_PATH_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    WRITABLE_FIELD_NUMBER: _ClassVar[int]
    version: str
    server_id: str
    device: str
    device_name: str
    kernel_path: str
    limits: Limits
    socket_path: str
    ticket: bytes
    writable: bool
    def __init__(self, version: _Optional[str] = ..., server_id: _Optional[str] = ..., device: _Optional[str] = ..., device_name: _Optional[str] = ..., kernel_path: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., socket_path: _Optional[str] = ..., ticket: _Optional[bytes] = ..., writable: _Optional[bool] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_message_bytes", "max_queue_bytes", "max_queue_calls", "max_top_k", "max_chain_layers", "max_shared_bytes")
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_CALLS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOP_K_FIELD_NUMBER: _ClassVar[int]
    MAX_CHAIN_LAYERS_FIELD_NUMBER: _ClassVar[int]
    MAX_SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_queue_bytes: int
    max_queue_calls: int
    max_top_k: int
    max_chain_layers: int
    max_shared_bytes: int
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_queue_bytes: _Optional[int] = ..., max_queue_calls: _Optional[int] = ..., max_top_k: _Optional[int] = ..., max_chain_layers: _Optional[int] = ..., max_shared_bytes: _Optional[int] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("id", "method", "layers", "versions", "dtype", "rows", "columns", "output_dtype", "k", "timeout_micros", "payload_bytes", "chunk", "input", "output", "restartable", "bundled", "filters", "request_id", "traceparent", "tracestate")
    ID_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MICROS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    RESTARTABLE_FIELD_NUMBER: _ClassVar[int]
    BUNDLED_FIELD_NUMBER: _ClassVar[int]
    FILTERS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRACESTATE_FIELD_NUMBER: _ClassVar[int]
    id: int
    method: Method
    layers: _containers.RepeatedScalarFieldContainer[str]
    versions: _containers.RepeatedScalarFieldContainer[str]
    dtype: DataType
    rows: int
    columns: int
    output_dtype: DataType
    k: int
    timeout_micros: int
    payload_bytes: int
    chunk: Chunk
    input: Span
    output: Span
    restartable: bool
    bundled: int
    filters: _containers.RepeatedScalarFieldContainer[bytes]
    request_id: str
    traceparent: str
    tracestate: str
    def __init__(self, id: _Optional[int] = ..., method: _Optional[_Union[Method, str]] = ..., layers: _Optional[_Iterable[str]] = ..., versions: _Optional[_Iterable[str]] = ..., dtype: _Optional[_Union[DataType, str]] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ..., output_dtype: _Optional[_Union[DataType, str]] = ..., k: _Optional[int] = ..., timeout_micros: _Optional[int] = ..., payload_bytes: _Optional[int] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., input: _Optional[_Union[Span, _Mapping]] = ..., output: _Optional[_Union[Span, _Mapping]] = ..., restartable: _Optional[bool] = ..., bundled: _Optional[int] = ..., filters: _Optional[_Iterable[bytes]] = ..., request_id: _Optional[str] = ..., traceparent: _Optional[str] = ..., tracestate: _Optional[str] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("key", "total_rows", "last", "continues")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ROWS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    key: int
    total_rows: int
    last: bool
    continues: bool
    def __init__(self, key: _Optional[int] = ..., total_rows: _Optional[int] = ..., last: _Optional[bool] = ..., continues: _Optional[bool] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("region", "offset", "size")
    REGION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    region: int
    offset: int
    size: int
    def __init__(self, region: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Allocation(_message.Message):
    __slots__ = ("id", "size", "on_gpu")
    ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ON_GPU_FIELD_NUMBER: _ClassVar[int]
    id: int
    size: int
    on_gpu: bool
    def __init__(self, id: _Optional[int] = ..., size: _Optional[int] = ..., on_gpu: _Optional[bool] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("payload", "calls", "cancel", "ticket", "allocate", "release", "pieced_bytes", "expect_call")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ALLOCATE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    PIECED_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXPECT_CALL_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    cancel: _containers.RepeatedScalarFieldContainer[int]
    ticket: bytes
    allocate: _containers.RepeatedCompositeFieldContainer[Allocation]
    release: _containers.RepeatedScalarFieldContainer[int]
    pieced_bytes: int
    expect_call: bool
    def __init__(self, payload: _Optional[bytes] = ..., calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., cancel: _Optional[_Iterable[int]] = ..., ticket: _Optional[bytes] = ..., allocate: _Optional[_Iterable[_Union[Allocation, _Mapping]]] = ..., release: _Optional[_Iterable[int]] = ..., pieced_bytes: _Optional[int] = ..., expect_call: _Optional[bool] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "code", "message", "versions", "columns", "payload_bytes", "inner_row_bytes", "string_ids", "request_id")
    ID_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    INNER_ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
    STRING_IDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    code: int
    message: str
    versions: _containers.RepeatedScalarFieldContainer[str]
    columns: int
    payload_bytes: int
    inner_row_bytes: int
    string_ids: bool
    request_id: str
    def __init__(self, id: _Optional[int] = ..., code: _Optional[int] = ..., message: _Optional[str] = ..., versions: _Optional[_Iterable[str]] = ..., columns: _Optional[int] = ..., payload_bytes: _Optional[int] = ..., inner_row_bytes: _Optional[int] = ..., string_ids: _Optional[bool] = ..., request_id: _Optional[str] = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("server_id", "max_message_bytes", "max_queue_bytes", "max_queue_calls", "max_bundle_rows", "max_pieced_bytes", "crowded", "gpu_uuid")
    SERVER_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_CALLS_FIELD_NUMBER: _ClassVar[int]
    MAX_BUNDLE_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_PIECED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CROWDED_FIELD_NUMBER: _ClassVar[int]
    GPU_UUID_FIELD_NUMBER: _ClassVar[int]
    server_id: str
    max_message_bytes: int
    max_queue_bytes: int
    max_queue_calls: int
    max_bundle_rows: int
    max_pieced_bytes: int
    crowded: bool
    gpu_uuid: bytes
    def __init__(self, server_id: _Optional[str] = ..., max_message_bytes: _Optional[int] = ..., max_queue_bytes: _Optional[int] = ..., max_queue_calls: _Optional[int] = ..., max_bundle_rows: _Optional[int] = ..., max_pieced_bytes: _Optional[int] = ..., crowded: _Optional[bool] = ..., gpu_uuid: _Optional[bytes] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ("payload", "replies", "greeting", "retire")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    RETIRE_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    greeting: Greeting
    retire: bool
    def __init__(self, payload: _Optional[bytes] = ..., replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ..., greeting: _Optional[_Union[Greeting, _Mapping]] = ..., retire: _Optional[bool] = ...) -> None: ...
