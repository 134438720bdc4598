"""Twenty schemas of the kinds that people write."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, least=0, most=3):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD, FLAG = {"type": "string", "maxLength": 8}, {"type": "boolean"}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
LONG_KEYS = record(
    customer_has_confirmed_the_delivery_address=FLAG,
    estimated_number_of_working_days_until_arrival=AGE,
    preferred_method_of_contacting_the_customer={"enum": ["telephone", "electronic mail"]},
    order_contains_fragile_or_hazardous_items=FLAG,
)
SCHEMAS = [
    LONG_KEYS,
    record(name=WORD, age=AGE),
    record(answer={"type": "string"}),
    record(person=record(name=WORD, address=record(city=WORD, code={"type": "string", "pattern": "^[0-9]{5}$"}))),
    record(tags=array(WORD, 1)),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 9.5}, currency={"const": "€"}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(note={"type": ["string", "null"], "maxLength": 4}),
    record(**{"名前": WORD, 'a "quoted" key': FLAG}),
    record(a=FLAG, b=AGE, c=WORD) | {"required": ["b"]},
    {"type": "object"},
    {"type": "object", "additionalProperties": AGE, "maxProperties": 2},
    array(record(x=AGE, y=AGE), 2),
    {"type": "array", "prefixItems": [WORD, AGE, FLAG], "items": False, "minItems": 3},
    {"enum": ["yes", "no", 3, None, [1, 2]]},
    {"type": "integer", "minimum": -50, "maximum": 50, "multipleOf": 7},
    {"anyOf": [record(kind={"const": "cat"}, lives=AGE), record(kind={"const": "car"}, electric=FLAG)]},
    {"allOf": [{"type": "string", "minLength": 3}, {"maxLength": 5}]},
    {"$ref": "#/$defs/node", "$defs": {"node": record(value=FLAG, children=array({"$ref": "#/$defs/node"}, 0, 2))}},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{2,4}$"},
]
